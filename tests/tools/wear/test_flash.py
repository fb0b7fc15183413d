"""The model of a drive, against what is known of greedy collection."""

import math

import numpy as np
import pytest

from kvtier import KVTierError
from kvtier.tools.wear.flash import Flash, FlashMedium

UNIT_PAGES, UNITS = 512, 256


def analytic(spare):
    """A victim's valid share `v` solves v = exp((v - 1)(1 + spare)), for large units (Desnoyers, SYSTOR 2012)."""
    valid = 0.0
    for _ in range(5000):
        valid = math.exp((valid - 1) * (1 + spare))
    return 1 / (1 - valid)


def steady(flash, pages, batches):
    """Fill the drive, and return its amplification over the second half of the batches."""
    flash.write(np.arange(pages))
    for number, batch in enumerate(batches):
        if number == len(batches) // 2:
            flash.written_pages = flash.copied_pages = 0
        flash.write(batch)
    return flash.amplification


@pytest.mark.parametrize("spare", [0.07, 0.15, 0.28, 1.0])
def test_uniform_random_writes_follow_the_analytic_curve(spare):
    pages, chance = round(UNITS * UNIT_PAGES / (1 + spare)), np.random.default_rng(0)
    batches = [np.unique(chance.integers(pages, size=256)) for _ in range(4 * pages // 256)]
    # One more unit, for the one that is kept free.
    found = steady(Flash(pages, UNIT_PAGES, UNITS + 1), pages, batches)
    assert found == pytest.approx(analytic(spare), rel=0.03)


def test_sequential_writes_are_never_copied():
    pages = 3001
    flash = Flash(pages, 32, 100)
    assert steady(flash, pages, np.array_split(np.arange(6 * pages) % pages, 400)) == 1
    assert flash.stalls == 0


@pytest.mark.parametrize("apart", [True, False])
def test_handles_keep_two_logs_of_different_pace_from_being_copied(apart):
    flash = Flash(2048, 32, 70)
    for step in range(3000):
        flash.write(np.arange(4 * step, 4 * step + 4) % 256, 1)
        flash.write(256 + np.arange(4 * step, 4 * step + 4) % 1792, 2 if apart else 1)
    assert (flash.amplification == 1, flash.stalls == 0) == (apart, apart)


@pytest.mark.parametrize("deallocate", [True, False])
def test_deallocated_pages_are_not_copied(deallocate):
    flash = Flash(1024, 32, 36)
    flash.write(np.arange(1024))
    if deallocate:
        flash.deallocate(np.arange(1, 1024, 2))
    for _ in range(3):
        flash.write(np.arange(0, 1024, 2)[:48])
    for pages in np.split(np.arange(0, 1024, 2), 32) * 3:
        flash.write(pages)
    assert flash.copied_pages < 32 if deallocate else flash.copied_pages > 400


def test_more_open_units_than_spare_flash_is_an_error():
    flash = Flash(1024, 32, 35)
    flash.write(np.arange(1024))
    with pytest.raises(KVTierError, match="fewer handles"):
        for handle in range(1, 9):
            flash.write(np.array([handle]), handle)


def test_writes_that_split_pages_write_each_once():
    flash = Flash(70, 7, 12)
    medium = FlashMedium(flash, 1000, 7)
    for offset in range(0, 9000, 90):
        medium.write(offset, 90, 0)
    assert flash.written_pages == 63
