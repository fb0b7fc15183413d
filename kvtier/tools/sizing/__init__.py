"""Works out what a model keeps in its cache, as the same parts that a `KVSpec` has."""
