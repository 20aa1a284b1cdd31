"""What a fit chose, and what its unlabelled rows did, in a few lines."""

from ucvme.inference.run_folder import RunRecord


def account(record: RunRecord) -> list[str]:
    result, lines = record.result, []
    for member in result.get("members", []):
        lines.append("{name}: held-out MAE {mae:.4g}, share {share:.0%}.".format(**member))
    available, used = record.rows["unlabeled"], result.get("unlabeled_used")
    if available and used:
        line = f"The model learned from {used} of the {available} unlabelled rows."
        if before := result.get("teachers_mae"):
            line += (
                f" Their student took the held-out MAE from {before:.4g} to {result['mae']:.4g}."
            )
        lines.append(line)
    elif available and used == 0:
        lines.append(f"The model learned from none of the {available} unlabelled rows.")
    return lines
