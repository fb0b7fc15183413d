import random

from kvtier.index.table import KeyTable


def test_the_table_agrees_with_a_dict_while_it_grows_and_churns():
    choose, table, model = random.Random(0), KeyTable(lambda extra: None), {}
    for _ in range(40):
        # Some share their low half, and so their bucket.
        fresh = [choose.randbytes(16) for _ in range(200)] + [bytes(8) + choose.randbytes(8) for _ in range(3)]
        model.update(zip(fresh, table.intern(fresh), strict=True))
        gone = choose.sample(sorted(model), 80)
        table.remove([model.pop(key) for key in gone])
        assert not any(map(table.find, gone))
    assert len(table) == len(model) == len(set(model.values()))
    assert all(table.find(key) == slot and table.key(slot) == key for key, slot in model.items())
    assert table.intern(list(model)) == list(model.values())
