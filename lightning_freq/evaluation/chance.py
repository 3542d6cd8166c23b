"""Notices a model that only guesses, which is most often a fault in how it was loaded."""

from dataclasses import replace

import pyarrow.compute as pc

from lightning_freq.store.records import Records

_MARGIN = 0.05


def with_chance_doubt(records: Records, outputs: int, causes: str) -> Records:
    """`causes` lists what to check, in the words of the caller's own settings."""
    band = records.info.band
    clean = records.table.filter((pc.field("band") == band) & (pc.field("family") == "clean"))
    top1 = (clean["rank"].to_numpy() == 1).mean()
    if top1 > 1 / outputs + _MARGIN:
        return records
    check = "Check" if band == "full" else f"If {band} should hold the class, check"
    doubt = (
        f"The model is at chance on clean images: {top1:.1%} with {outputs:,} outputs. "
        f"{check} {causes}."
    )
    warnings = list(dict.fromkeys([*records.info.warnings, doubt]))
    return replace(records, info=replace(records.info, warnings=warnings))
