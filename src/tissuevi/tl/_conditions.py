"""Compare conditions, with the patient as the unit."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from tissuevi.data import (
    Data,
    check_choice,
    gene_identifiers,
    keys,
    one_modality,
    preview,
    read_domains,
    read_expression,
    read_groups,
    run_setting,
    spot_table,
)


def _units(obs: pd.DataFrame, patient_key: str, condition_key: str | None) -> pd.DataFrame:
    """Each spot's patient and, if there is a key, its condition."""
    arguments = {"patient_key": patient_key} | (
        {"condition_key": condition_key} if condition_key else {}
    )
    for argument, name in arguments.items():
        read_groups(obs, argument, name)
    if patient_key == condition_key:
        raise ValueError("Each patient is a condition of their own, so there are no replicates.")
    return obs[list(arguments.values())].reset_index(drop=True)


def patient_counts(
    adata: Data, condition_key: str, patient_key: str = "patient", key: str = keys.DOMAIN
) -> pd.DataFrame:
    """(Patients, conditions) × domains: the numbers of spots, over all of a patient's sections."""
    obs = spot_table(adata).obs
    units = _units(obs, patient_key, condition_key)
    labels = pd.Series(read_domains(obs, key).remove_unused_categories())
    groups = labels.groupby([pd.Categorical(column) for _, column in units.items()], observed=True)
    counts = groups.value_counts().unstack(fill_value=0).rename_axis(list(units), axis=0)
    return counts[counts.sum(axis=1) > 0].rename_axis(columns="domain")


def _design(units: pd.DataFrame, conditions: list) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that are used, and their design without the conditions and with them."""
    patients, given = (units.iloc[:, column].astype(object) for column in (0, 1))
    is_paired = patients.duplicated(keep=False).to_numpy()
    is_used = is_paired | ~is_paired.any()
    if len(conditions) < 2:
        raise ValueError(f"adata.obs[{given.name!r}] has only one condition.")
    if few := [each for each in conditions if np.sum(given[is_used] == each) < 2]:
        who = "patients that were measured in several conditions" if is_paired.any() else "patients"
        raise ValueError(
            f"The conditions {preview(few)} have fewer than two {who}. Spots and sections of one "
            "patient are not replicates, so a difference could not be told from that patient's own."
        )
    if not is_used.all():
        warnings.warn(
            "The design is paired, so those with one condition are left out: "
            f"{preview(patients[~is_used])}.",
            stacklevel=3,
        )
    base = (
        pd.get_dummies(patients[is_used]).to_numpy(float)
        if is_paired.any()
        else np.ones((len(units), 1))
    )
    return (
        is_used,
        base,
        np.column_stack([base, *(given[is_used] == each for each in conditions[1:])]),
    )


def compare_conditions(
    adata: Data,
    condition_key: str,
    patient_key: str = "patient",
    key: str = keys.DOMAIN,
    *,
    reference: str | None = None,
) -> pd.DataFrame:
    """Test whether each domain's share of the tissue differs between conditions.

    Each patient counts once, however many sections they have. Shares sum to one, so each is taken
    relative to the patient's typical domain: one that grows does not make the others shrink. If
    patients were measured in several conditions, each is compared with themselves.

    Parameters
    ----------
    adata
        Gains the arguments in `uns[key + "_comparison"]`, so that a report shows the comparison.
    condition_key, patient_key, key
        The `obs` columns of conditions, patients and domains. Each condition needs two patients.
    reference
        The condition that the others are set against; by default the first category.

    Returns
    -------
    pandas.DataFrame
        On the domains. `effect` is the log2 fold change of the `condition` that differs most from
        the reference. `pval` is from an F test over all conditions, and `qval` is its false
        discovery rate. A column `share <condition>` has each condition's mean share.
    """
    from statsmodels.regression.linear_model import OLS

    counts = patient_counts(adata, condition_key, patient_key, key)
    if counts.shape[1] < 2:
        raise ValueError(f"adata.obs[{key!r}] needs at least two domains to compare.")
    conditions = counts.index.unique(1).sort_values().tolist()
    if reference is not None:
        check_choice("reference", str(reference), map(str, conditions))
        conditions.sort(key=lambda each: str(each) != str(reference))
    is_used, base, full = _design(counts.index.to_frame(index=False), conditions)
    totals = counts.sum(axis=1).to_numpy()[is_used, None]
    shares = counts[is_used] / totals
    # The same floor for all, so that a small biopsy's zero is no larger than a large one's.
    logs = np.log2(shares.to_numpy() + 0.5 / np.median(totals))
    logs -= logs.mean(axis=0)
    logs -= np.median(logs, axis=1, keepdims=True)

    rows = []
    for values in logs.T:
        fit = OLS(values, full).fit()
        effects = fit.params[base.shape[1] :]
        largest = np.abs(effects).argmax()
        pvalue = fit.compare_f_test(OLS(values, base).fit())[1] if np.ptp(values) > 1e-9 else 1.0
        rows.append((effects[largest], conditions[1 + largest], np.nan_to_num(pvalue, nan=1.0)))
    table = pd.DataFrame(rows, counts.columns, ["effect", "condition", "pval"])
    if not adata.is_view:
        asked = {"condition_key": condition_key, "patient_key": patient_key}
        adata.uns[key + keys.COMPARISON_SUFFIX] = asked | {"reference": str(conditions[0])}
    table["qval"] = stats.false_discovery_control(table["pval"])
    return table.join(
        shares.groupby(level=1, observed=True).mean().T.rename(columns="share {}".format)
    )


def domain_pseudobulk(
    adata: Data,
    patient_key: str = "patient",
    key: str = keys.DOMAIN,
    *,
    condition_key: str | None = None,
    layer: str | None = None,
    modality: str | None = None,
) -> AnnData:
    """Sum the raw counts by patient and domain, for PyDESeq2 or another tool for bulk data.

    Parameters
    ----------
    adata
        Left unchanged.
    patient_key, key
        The `obs` columns of patients and domains.
    condition_key
        Keeps apart the conditions of a patient that has several. By default `"condition"`, if
        there is such a column.
    layer, modality
        See `domain_markers`.

    Returns
    -------
    anndata.AnnData
        Dense whole numbers, (patient, domain) × genes. `obs` has `n_spots`, and every column that
        has one value within each row, such as the condition.
    """
    obs, (name, source) = spot_table(adata).obs, one_modality(adata, modality)
    if condition_key is None and keys.CONDITION in obs and patient_key != keys.CONDITION:
        condition_key = keys.CONDITION if obs[keys.CONDITION].notna().all() else None
    units = _units(obs, patient_key, condition_key).assign(**{key: read_domains(obs, key)})
    rows = units.groupby(list(units), observed=True).ngroup().fillna(-1).to_numpy(np.intp)
    expression = read_expression(source, layer or run_setting(source, key, "layer"), "counts", name)
    # Unlabelled spots go to a first row, which is dropped.
    counts = expression.summed(rows + 1)[1:][:, ~expression.left_out].toarray()
    first = np.unique(rows, return_index=True)[1][int(rows.min() < 0) :]
    codes = {column: pd.factorize(values)[0] for column, values in obs.items()}
    constant = [
        column for column, each in codes.items() if (each == each[first][rows])[rows >= 0].all()
    ]
    table = obs.iloc[first][constant].assign(n_spots=np.bincount(rows[rows >= 0]))
    for column in table.select_dtypes("category"):
        table[column] = table[column].cat.remove_unused_categories()
    table.index = units.iloc[first].astype(str).agg("_".join, axis=1).to_numpy()
    var = source.var.set_axis(gene_identifiers(source.var))[~expression.left_out]
    return AnnData(np.rint(counts).astype(np.int64), table, var)
