"""Random layers whose weights are constants, which are packed once as a model's are."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

import einsmith as es
from einsmith.api.plan_function import PlanCallable
from einsmith.backends.registry import device_for
from einsmith.codegen.resources import ResourceError
from einsmith.compiler.config import Config
from einsmith.graph.packing import pack_constants
from einsmith.ir.constants import ConstantTensor, SpreadFilters
from einsmith.ir.expr import Read
from einsmith.ir.walk import rewrite_each
from einsmith.kernel_cache.building import BuildJob
from einsmith.plan.winograd import are_spread
from einsmith.runtime.launch_plan import LaunchPlanBuilder
from tests.programs.configs import random_config
from tests.programs.layers import LayerWriter
from tests.programs.trial import Trial, assert_accepted


class ConstantWriter(LayerWriter):
    def __post_init__(self):
        super().__post_init__()
        self.dtype, self.is_long = self.pick(("float32",) * 5 + ("bfloat16", "float64")), False

    def product_type(self):
        return self.pick((self.dtype,) * 3 + ("int8", "bfloat16", "float16"))

    def statements(self):
        self.pick((self.product, self.convolution, self.image_layers, self.image_layers))()
        for _ in range(self.pick((0, 1, 1))):
            self.pick((self.usual_epilogue,) * 3 + (self.any_epilogue,))()

    def window(self, sizes, taps, step):
        """Sets the axes of a window over an image, and gives its two indices."""
        places = []
        for (place, tap), size, width in zip(("PR", "QS"), sizes, taps, strict=True):
            margin = self.pick((width // 2, width // 2, 0)) if size >= width else width // 2 + 1
            self.axes |= {place: (size + 2 * margin - width) // step + 1, tap: width}
            places.append((f"{place} * {step} + {tap} - {margin}", size))
        return places

    def image_layers(self):
        """A channels-last convolution, and perhaps a depthwise one or a pool after it."""
        sizes, width = [self.chance.randint(2, 30) for _ in range(2)], self.pick((1, 3, 3))
        self.axes = {"N": self.pick((1, 2, 3)), "F": 16 + self.size(90), "C": self.size(80)}
        image = self.operand(["N", *self.window(sizes, (width, width), 1), "C"])
        self.finish("NPQF", "+=!", f"{image}.pad(0) * {self.operand('FCRS')}", False)
        if self.maybe(0.4):
            return
        self.axes = {axis: self.axes[axis] for axis in "NPQF"}
        self.finish(
            "NPQF", "=", f"max({self.made[-1]}[N, P, Q, F] + {self.operand('F')}, -1)", False
        )
        taps, source = [self.pick((3, 3, 3, 2, 5)) for _ in range(2)], self.made[-1]
        (down, _), (along, _) = self.window(self.shapes[source][1:3], taps, self.pick((1, 2)))
        pixel = f"{source}[N, {down}, {along}, F]"
        if self.maybe(0.3):
            self.finish("NPQF", self.pick((">=!", "+=!")), f"{pixel}.pad(-2)", False)
        else:
            self.finish("NPQF", "+=!", f"{pixel}.pad(0) * {self.operand('FRS')}", False)


def with_constants(program, values):
    """Every input but the first is one."""
    kept = {each.tensor for each in program.statements}
    known = {
        t: (SpreadFilters if are_spread(values[t.name]) else ConstantTensor).like(t)
        for t in program.inputs[1:]
        if t not in kept
    }

    def marked(value):
        return rewrite_each(Read, value, lambda r: replace(r, tensor=known.get(r.tensor, r.tensor)))

    statements = tuple(replace(each, value=marked(each.value)) for each in program.statements)
    inputs = tuple(known.get(each, each) for each in program.inputs)
    return replace(program, inputs=inputs, statements=statements)


class ConstantTrial(Trial):
    def check(self, schedules, default=True, specialists=False):
        program, config = with_constants(self.case.program(), self.case.arguments), None
        job = BuildJob(program, device_for(self.target), (self.providers or "generated",))
        compiler = job.provider_set().compiler
        drawn = (random_config(compiler, self.chance, specialists) for _ in range(schedules))
        try:
            for config in [None] * default + [*dict.fromkeys(x.to_text() for x in drawn if x)]:
                self.announce(config)
                self._run(replace(job, pinned=config))
        except Exception as error:
            error.add_note(f"with constants, on {self.target}, config {config}\n{self.case}")
            raise

    def _run(self, job):
        try:
            artifact = job.build()
        except (es.ProgramError, ResourceError):
            if job.pinned is None:
                raise
            self.counts["configs refused"] += 1
            return
        builder, given = LaunchPlanBuilder(), self.case.arguments
        numbers = [
            builder.constant(t, given[t.name])
            if isinstance(t, ConstantTensor)
            else builder.input(t)
            for t in artifact.inputs
        ]
        numbers += map(builder.output, artifact.arguments[len(numbers) :])
        builder.launch(artifact, numbers, [given[each.name] for each in artifact.params])
        plan = pack_constants(
            builder.finish(), [SimpleNamespace(artifact=artifact, job=job, copies=1)]
        )
        plan.validate()
        assert not any(each.packed for each in plan.artifacts)
        if self.runs:
            inputs = (self.put(np.ascontiguousarray(given[t.name])) for t in plan.inputs)
            results = PlanCallable(plan, self.target)(*inputs)
            self._results.append(results)
            for tensor, result in zip(plan.outputs, results, strict=True):
                assert_accepted(tensor.name, self.get(result), self._expect(self.case)[tensor.name])
        self.counts.update(configs=1, packed=bool(artifact.packed))
        for schedule in Config.from_text(artifact.config).schedules:
            self.counts.update({"winograd", "band", "panel"}.intersection(schedule.chosen()))
