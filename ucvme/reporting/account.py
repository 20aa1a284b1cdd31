"""What a fit chose, and what its unlabelled rows did, in a few lines."""

from ucvme.inference.run_folder import RunRecord


def rows_line(record: RunRecord) -> str:
    others = "{selection} pick the checkpoint and {calibration} calibrate"
    others = "and held-out predictions calibrate" if record.config.folds else others
    line = "{labeled} labelled rows train, " + others + ". There are {unlabeled} unlabelled rows."
    return line.format(**record.rows)


def account(record: RunRecord) -> list[str]:
    result, lines = record.result, []
    for member in result.get("members", []):
        lines.append("{name}: held-out MAE {mae:.4g}, share {share:.0%}.".format(**member))
    available, used = record.rows["unlabeled"], result.get("unlabeled_used")
    if available and used:
        lines.append(f"The model learned from {used} of the {available} unlabelled rows.")
        if "teachers_mae" in result:
            line = "Their student took the held-out MAE from {teachers_mae:.4g} to {mae:.4g}."
            lines.append(line.format(**result))
    elif available and used == 0:
        lines.append(f"The model learned from none of the {available} unlabelled rows.")
        if "led_by" in result:
            lines.append(f"Its best network is {result['led_by']}, which trains on labels alone.")
    if "columns_mae" in result:
        line = "The columns took the held-out MAE from {files_mae:.4g} to {columns_mae:.4g}."
        lines.append(line.format(**result))
    for name, calibration in zip(record.columns.target, record.calibration, strict=True):
        for side, end in zip(("below", "above"), calibration.bounds, strict=True):
            if end is not None and not record.config.bounds:
                lines.append(f"Many labels of {name} are {end:g}, so no prediction goes {side} it.")
    return lines
