# What the GRPO and the PPO recipe share: Qwen2.5-3B-Instruct on one node with four 80 GB GPUs.
data:
  train_files: /tmp/lake/train.parquet
  val_files: /tmp/lake/val.parquet
  max_prompt_length: 1024
  max_response_length: 3072  # the whole episode, with the lake after every move

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-3B-Instruct
    use_remove_padding: true
    enable_gradient_checkpointing: true
  actor:
    optim:
      lr: 1.0e-6
    ppo_micro_batch_size_per_gpu: 4
  rollout:
    name: vllm
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.5
    log_prob_micro_batch_size_per_gpu: 8
    multi_turn:
      enable: true
      format: hermes
      tool_config_path: examples/frozen_lake/tools.yaml
      max_assistant_turns: 16
      max_tool_response_length: 1024
    agent:
      agent_loop_manager_class: rollscope.integrations.verl.TracedAgentLoopManager

trainer:
  project_name: frozen_lake
  nnodes: 1
  n_gpus_per_node: 4
  total_epochs: 4
  test_freq: 8
  save_freq: 32
  logger: [console]
