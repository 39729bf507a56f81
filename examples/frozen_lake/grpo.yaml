# Eight episodes on each lake, compared with one another.
defaults: [ppo_trainer, lake, _self_]

algorithm:
  adv_estimator: grpo

data:
  train_batch_size: 64

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 32
    use_kl_loss: true
    kl_loss_coef: 0.001
  ref:
    log_prob_micro_batch_size_per_gpu: 8
  rollout:
    n: 8

trainer:
  experiment_name: grpo
