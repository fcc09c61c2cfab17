hydra:
  searchpath: [pkg://verl/trainer/config]
defaults: [ppo_megatron_trainer, _self_]

data:
  train_files: [
    "sets/logic/train.parquet",
    # "sets/old/train.parquet",
    "sets/code/train.parquet",
  ]
  val_files: sets/logic/test.parquet
  train_batch_size: 32
  max_prompt_length: 1024
  max_response_length: 3_000

algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: False
  filter_groups: {enable: true, metric: score, max_num_gen_batches: 5}
  rollout_correction: {rollout_is: token, rollout_is_threshold: 4.0, rollout_token_veto_threshold: null}

actor_rollout_ref:
  model: {path: weights/base}
  actor:
    policy_loss: {loss_mode: gspo}
    clip_ratio_low: 1e-4
    clip_ratio_high: 6e-4
    ppo_mini_batch_size: 8
    optim: {lr: 2e-6}
    megatron: {pipeline_model_parallel_size: 2}
  rollout: {name: vllm, n: 4, top_p: 1, top_k: -1}

custom_reward_function: {path: judge/grade.py}

trainer:
  project_name: café
  experiment_name: 2026-01-31
  default_local_dir: out/${trainer.project_name}/${.experiment_name}
  logger: [console, tensorboard, mlflow]
  test_freq: 20
  save_freq: 40
  max_actor_ckpt_to_keep: 3
