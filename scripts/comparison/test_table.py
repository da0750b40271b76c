"""Checks how rounds become a row, on made-up figures."""

import unittest

from .programs import Failed
from .table import Group, Quantity, Row, Series


def judge(quantity: Quantity, ours: list[float], peer: list[float], target: float) -> tuple[str, str]:
    row = Row("title", Series("ours", lambda _: ours.pop(0)), Series("peer", lambda _: peer.pop(0)), target)
    group = Group(quantity, "sm", 1000, [row])
    group.measure(len(ours), 0.1)
    return group.judge(row)


class RowTest(unittest.TestCase):
    def test_a_row_shows_the_round_with_the_median_ratio_so_that_its_figures_divide_to_it(self) -> None:
        line, _ = judge("latency", [1, 4, 5], [4, 2, 10], 0.95)
        self.assertEqual(line, "| title | 5.00 µs | peer | 10.0 µs | 0.50 | at most 0.95 x | met |")

    def test_a_rate_or_bandwidth_must_be_above_its_target(self) -> None:
        self.assertEqual(judge("rate", [1], [3], 2)[1], "met")
        line, _ = judge("bandwidth", [1], [0.5], 0.8)
        self.assertEqual(line, "| title | 1.00 GB/s | peer | 2.00 GB/s | 0.50 | at least 0.8 x | missed |")

    def test_a_share_of_a_core_must_be_above_its_target(self) -> None:
        line, _ = judge("share", [0.025], [0.5], 0.8)
        self.assertEqual(line, "| title | 2.5% | peer | 50.0% | 0.05 | at least 0.8 x | missed |")

    def test_a_latency_with_no_peer_is_judged_in_microseconds(self) -> None:
        row = Row("title", Series("ours", lambda _: 120), None, 100)
        group = Group("latency", "sm", 8, [row])
        group.measure(1, 0.1)
        self.assertEqual(group.judge(row)[0], "| title | 120 µs |  |  |  | at most 100 µs | missed |")

    def test_an_absolute_target_bounds_our_figure_and_not_the_ratio(self) -> None:
        row = Row("title", Series("ours", lambda _: 25), Series("peer", lambda _: 10), 20, absolute=True)
        group = Group("count", "tcp", 0, [row])
        group.measure(1, 0.1)
        self.assertEqual(group.judge(row)[0], "| title | 25.0 | peer | 10.0 | 2.50 | at most 20 | missed |")

    def test_the_programs_take_turns(self) -> None:
        order: list[str] = []

        def series(name: str) -> Series:
            def run(_: int) -> float:
                order.append(name)
                return 1

            return Series(name, run)

        peer = series("b")
        Group("rate", "sm", 8, [Row("", series("a"), peer), Row("", series("c"), peer)]).measure(2, 0.1)
        self.assertEqual("".join(order), "abcabc")

    def test_a_failed_program_meets_no_target_and_its_words_stay_in_their_cell(self) -> None:
        def fail(_: int) -> float:
            raise Failed("a|b\n<c>")

        row = Row("title", Series("ours", lambda _: 1), Series("peer", fail), 1)
        group = Group("latency", "sm", 8, [row])
        group.measure(3, 0.1)
        self.assertEqual(
            group.judge(row)[0], r"| title | 1.00 µs | peer |  |  | at most 1 x | not measured: a\|b \<c> |"
        )
