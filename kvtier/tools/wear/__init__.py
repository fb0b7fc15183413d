"""Flash wear: the SSD log without its I/O, on a model of a drive."""
