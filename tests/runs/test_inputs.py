"""What the user or a checkpoint says of the data is followed, or the doubt is said."""

from pathlib import Path

from lightning_freq import load_run
from tests.runs.launching import evaluation


def test_a_run_is_evaluated_on_its_own_images_with_other_labels(stripes, trained):
    rows = [f"{file.name},down" for file in stripes.glob("val/*/*")]
    Path("corrected.csv").write_text("\n".join(rows))
    evaluation(trained, "data.labels=corrected.csv", "eval.bands=lp10")
    assert set(load_run("eval").labels) == {1}
