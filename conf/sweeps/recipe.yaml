# A W&B sweep over the recipe, for one band:
#
#   wandb sweep conf/sweeps/recipe.yaml
#   wandb agent ENTITY/PROJECT/ID
#
# As it stands it trains on the demo. Add your preset and data.path to the command.
program: lightning_freq
command: ["${interpreter}", -m, "${program}", train, band=lp65, "${args}"]
method: bayes
run_cap: 20
metric:
  name: val/top1
  goal: maximize
parameters:
  train.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.1
  train.weight_decay:
    values: [0, 0.0001, 0.01]
