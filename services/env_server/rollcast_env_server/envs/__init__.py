"""The envs of a group: several ordinary envs, or one vector env."""
