"""PettingZoo's games, each as one Gymnasium env. Nothing here imports PettingZoo unless the user has."""
