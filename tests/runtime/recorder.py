"""Graph capture for tests that have no GPU."""


class Recorder:
    """Stands in for CUDA graphs: what it replays has the arguments that it was captured with."""

    def __init__(self):
        self.captures = self.replays = 0

    def is_capturing(self):
        return False

    def run_and_capture(self, launch):
        def replay():
            self.replays += 1
            launch()

        self.captures += 1
        launch()
        return replay

    def copy(self, target, source, size):
        raise AssertionError("so few launches are not worth a copy")
