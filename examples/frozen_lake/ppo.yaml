# One episode on each lake, judged by a critic that starts from the actor's weights.
defaults: [ppo_trainer, lake, _self_]

algorithm:
  adv_estimator: gae

data:
  train_batch_size: 256

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 64

critic:
  model:
    path: ${actor_rollout_ref.model.path}
    use_remove_padding: true
  optim:
    lr: 1.0e-5
  ppo_micro_batch_size_per_gpu: 4

trainer:
  experiment_name: ppo
