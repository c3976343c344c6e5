"""Checks of a fit against its data: residuals, the variogram, and the shares of the variance."""
