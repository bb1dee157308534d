"""Checks ``frames.py`` with the standard library alone, so that CI can run it on any Python."""

import importlib.util
import sys
import unittest
import weakref
from pathlib import Path

_PATH = Path(__file__).parents[2] / "tracker" / "_state" / "frames.py"
_spec = importlib.util.spec_from_file_location("tracker._state.frames", _PATH)
frames = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(frames)

counter = 0


def writing(scope, **values):
    """Writes from inside a generator, as ``run.steps`` does."""
    for name, value in values.items():
        frames.scopes()[scope].write(name, value)
    yield


class Frames(unittest.TestCase):
    def test_a_local_is_written_and_the_others_stay(self):
        def train(rate):
            epsilon, other = 1.0, "same"
            next(writing(f"{train.__qualname__}()", epsilon=0.5, rate=2))
            return epsilon, other, rate

        self.assertEqual(train(1), (0.5, "same", 2))

    def test_a_local_that_has_no_value_yet_is_written(self):
        def train():
            next(writing(f"{train.__qualname__}()", best=3))
            seen = best  # noqa: F821
            best = 4  # noqa: F841
            return seen

        self.assertEqual(train(), 3)

    def test_a_closure_sees_what_is_written_from_either_side(self):
        total = 0

        def inner():
            nonlocal total
            next(writing(f"{inner.__qualname__}()", total=7))
            return total

        self.assertEqual((inner(), total), (7, 7))
        next(writing(f"Frames.{self._testMethodName}()", total=8))
        self.assertEqual(((lambda: total)(), total), (8, 8))

    def test_a_global_is_written(self):
        next(writing(__name__, counter=5))
        self.assertEqual(counter, 5)

    def test_a_name_that_the_function_lacks_is_refused(self):
        with self.assertRaises(KeyError):
            frames.Locals(sys._getframe()).write("renamed", 1)

    def test_reading_keeps_nothing_alive(self):
        value = set()
        alive = weakref.ref(value)
        self.assertIn("value", frames.Locals(sys._getframe()).read())
        del value
        self.assertIsNone(alive())

    def test_enumerate_goes_on_from_the_skipped_items(self):
        def rest():
            frames.advance_enumerate(3)
            yield from "de"

        other = enumerate(letter for letter in "xy")
        self.assertEqual(list(enumerate(rest(), 1)), [(4, "d"), (5, "e")])
        self.assertEqual(next(other), (0, "x"))


if __name__ == "__main__":
    unittest.main()
