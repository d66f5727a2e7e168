"""What users hand to a bandit, checked and copied: arms, maps, contexts and past rewards."""
