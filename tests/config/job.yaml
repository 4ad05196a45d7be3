# Sections that belong to the trainer are passed over.
training:
  steps: 100
checkpoint:
  save_path: output/checkpoints
  load_path: output/checkpoints
  save_max: 2
  save_interleaved_steps: 1000
  async_save: true
  remove_redundancy: false
  prefix: qwen3
callbacks:
  - type: CheckpointCallback
    keep_every: 5000
    save_interval_seconds: 1800.5
  - type: LossCallback
    log_interval: 10
  - type: MaxLogitsMonitor
    step_interval: 50
target_layout:
  pp: 2
  tp: 4
conversion:
  qkv: blocks
