from kvtier.transfer.overload import OverloadController


def levels(controller, saturations):
    return [(controller.observe(saturation, 1), controller.level)[1] for saturation in saturations]


def test_it_goes_down_and_up_one_level_for_each_period():
    controller = OverloadController(0.9, 2, 0.5, 3)
    assert levels(controller, [1] * 8) == [0, 1, 1, 2, 2, 3, 3, 3]
    assert levels(controller, [0] * 10) == [3, 3, 2, 2, 2, 1, 1, 1, 0, 0]
    assert controller.steps == {"worse": 3, "better": 3}


def test_bursts_and_the_band_between_the_thresholds_change_nothing():
    controller = OverloadController(0.9, 2, 0.5, 3)
    assert set(levels(controller, [1, 0.8] * 5)) == {0}
    levels(controller, [1, 1])
    assert set(levels(controller, [0.7] * 10 + [0, 0, 0.6] * 5)) == {1}
