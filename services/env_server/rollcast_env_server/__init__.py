"""The env server: builds envs, preprocesses, steps groups and replays them. It never imports torch."""
