"""Python imports this when it starts, so every process of the stand-in's environment gets the results of kernels."""

from tests.system.cuda import stand_in

stand_in.emulate_kernels()
