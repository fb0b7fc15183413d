"""The acceptance test behind `kvtier gate`: the drive (G1), the baseline (G2), the gain (G3) and a soak (G4)."""
