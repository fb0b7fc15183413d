"""The wear simulator behind `kvtier wear`: the SSD log, without its I/O, on a model of a flash drive."""
