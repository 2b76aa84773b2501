"""The model that answers under a deployment's name during a rollout. It runs in Triton's Python."""
