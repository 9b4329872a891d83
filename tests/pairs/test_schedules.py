import pytest

from cvgl_ray.pairs.schedules import cosine_ease, decay, ease_power, power_ease, share_of


def test_keep_ratio_passes_through_its_three_targets_and_stays():
    assert ease_power(0.3, 0.8, 1) == pytest.approx(0.4854, abs=5e-5)
    assert [power_ease(0.3, 0.8, 1, x) for x in (0, 0.5, 1, 3)] == pytest.approx([0.3, 0.8, 1, 1])


def test_retention_follows_half_a_cosine_and_stays():
    assert [cosine_ease(0.5, 1, x) for x in (0, 1 / 3, 0.5, 1, 2)] == pytest.approx([0.5, 0.625, 0.75, 1, 1])


@pytest.mark.parametrize(("shape", "expected"), [("cosine", 0.045), ("linear", 0.04), ("constant", 0.06)])
def test_threshold_a_third_of_the_way(shape, expected):
    assert decay(0.06, 1 / 3, shape) == pytest.approx(expected)


def test_shares_round_up_as_exact_arithmetic_would():
    for count in [*range(201), 35_532, 500_000]:
        for percent in range(101):
            assert share_of(count, percent / 100) == -(-count * percent // 100)
    assert share_of(10, 0.1 + 0.2) == 3
