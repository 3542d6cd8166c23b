"""What a verdict asks for. These were fixed before any control ran on photographs."""

ERROR_RATE = 0.05
"""The most often that any row of one claim may get a wrong verdict."""
MIN_IMAGES = 20
MIN_SEEDS = 2
"""For a claim about training. One seed says nothing of how much trainings differ."""

MIN_DIFFERENCE = 0.1
"""The least effect that bears out one of the paper's claims, as a share of the images."""
MIN_GAIN = 0.02
"""The least gain in robust accuracy that counts for a kind of training."""
MIN_SHARE = 2 / 3
"""Of the standard model's lead on chance. The paper's least band keeps 50% against about 73%."""

STRONG_BASELINE, STRONG_BASELINE_OF_MANY, MANY_CLASSES = 0.85, 0.7, 100
"""The top-1 below which all bands may look alike. The second admits the paper's own model."""
MAX_LUCK = 0.5
"""The largest share of its right answers that a model may owe to guessing."""
FLOOR = 0.1
"""Where fewer images survive an attack, or fewer fall, a difference has no room to show."""
