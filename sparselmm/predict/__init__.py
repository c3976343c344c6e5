"""Random effects, predictions and forecasts."""
