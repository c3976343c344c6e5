"""A fit's results as one tree."""

from contextlib import suppress

import xarray as xr

from sparselmm.diagnostics.residuals import KINDS, RESIDUALS, fitted_values, labelled_residuals
from sparselmm.diagnostics.shares import icc, r_squared
from sparselmm.errors import InputError
from sparselmm.inference.components import random_covariance
from sparselmm.inference.parts import part_effects, part_names, thresholds
from sparselmm.inference.wald import covariance_parameters, fixed_covariance, fixed_effects
from sparselmm.means.smooths import POINTS, smooth_curves
from sparselmm.means.table import anova
from sparselmm.model.fitted import FittedModel, criteria_of, loglik_of, n_covariance_parameters
from sparselmm.predict.random_effects import random_effects


def results_tree(fit: FittedModel) -> xr.DataTree:
    """All the results. Those for each subject and each row are there if the fit has its rows."""
    return _tree(_tables(fit) | _by_group(fit) | _by_row(fit))


def public_tree(fit: FittedModel) -> xr.DataTree:
    """The results that show no subject."""
    return _tree(_tables(fit))


def _tree(nodes: dict[str, xr.Dataset]) -> xr.DataTree:
    def renamed(node: xr.Dataset) -> xr.Dataset:
        return node.rename({name: _escaped(name) for name in map(str, node.coords) if "/" in name})

    return xr.DataTree.from_dict({path: renamed(node) for path, node in nodes.items()})


def _escaped(name: str) -> str:
    return name.replace("/", "%2F")  # a tree would read it as a path


def _tables(fit: FittedModel) -> dict[str, xr.Dataset]:
    """The tables of estimates, and the root's attributes, among which netCDF allows no truth value or None."""
    model, estimates = fit.model, fit.estimates
    aic, bic = criteria_of(fit)
    facts = {
        "formula": model.specification.formula_text,
        "residual": model.residual and str(model.residual),
        "family": model.family.name,
        "link": model.family.link.name,
        "method": model.method,
        "nodes": estimates.nodes if model.covariance.effects else None,
        "solver": model.route.solver,
        "loglik": loglik_of(fit),
        "aic": aic,
        "bic": bic,
        "n_obs": model.metadata.n_obs,
        "n_covariance_parameters": n_covariance_parameters(fit),
        "converged": int(estimates.converged),
        "singular": int(estimates.singular),
    }
    others = {f"{part}_effects": part_effects(fit, part) for part in part_names(fit)}
    if model.family.categories:
        others["thresholds"] = thresholds(fit)
    return {
        "/": xr.Dataset(attrs={name: value for name, value in facts.items() if value is not None}),
        "fixed_effects": fixed_effects(fit).assign(covariance=fixed_covariance(fit)),
        "covariance_parameters": covariance_parameters(fit, "wald", None, None),
        **others,
    }


def _by_group(fit: FittedModel) -> dict[str, xr.Dataset]:
    groups = fit.model.metadata.groups
    nodes = {"r_squared": r_squared(fit)}
    with suppress(InputError):  # a saved sandwich over many terms has no joint tests
        nodes["anova"] = anova(fit, {})
    for group in groups:
        name = _escaped(group.name)
        nodes[f"random_covariance/{name}"] = random_covariance(fit, group.name).to_dataset(name="estimate")
        with suppress(InputError):  # for want of rows, or of a name that no column has
            nodes[f"random_effects/{name}"] = random_effects(fit, group.name, None)
    if fit.model.curves:
        nodes["smooths"] = smooth_curves(fit, POINTS, {})
    if groups:
        nodes["icc"] = icc(fit).to_dataset(name="estimate")
    return nodes


def _by_row(fit: FittedModel) -> dict[str, xr.Dataset]:
    if fit.rows is None:
        return {}
    columns = {"fitted": fitted_values(fit)}
    for kind in KINDS if fit.model.residual is None else RESIDUALS:
        with suppress(InputError):  # a singular R cannot normalize
            columns[f"{kind}_residuals"] = labelled_residuals(fit, kind)
    return {"rows": xr.Dataset(columns)}
