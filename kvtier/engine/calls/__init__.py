"""Gets and puts: each is cut into batches, which move between the caller and the tiers."""
