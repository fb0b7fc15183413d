"""A serving loop's paged pool, attached once: loads and saves run by themselves, and one poll a step reports them."""
