"""Keys and bytes: runs what policy decides, through transfer, on tiers."""
