"""`train vessel-gan`, which first traces its eyes, and `generate` from it."""

from contextlib import closing

import numpy as np
from inputs import Inputs, quietly
from steps import loop_of, report_steps
from timing import race, report, seconds


def vessel_gan(inputs: Inputs) -> None:
    files, eyes = inputs.photographs("fundus/odir", 100), inputs.amount(24, 4)
    data = quietly("ingest", files, out=inputs.out / "odir256")
    with closing(loop_of(inputs, "vessel-gan", "cpu", data, eyes=eyes, compile=False)) as loop:
        tracing_s = seconds(lambda: loop.method.prepare(loop.distributed, lambda: False))
        print(f"Tracing for vessel-gan: {tracing_s / eyes:.2f} s an eye, over {eyes}.")
        report_steps("vessel-gan", loop, inputs)
    run, weights = inputs.vessel_gan, "trained"
    if not run:
        options = {"eyes": eyes, "images": 32, "where": "split=train"}
        run, weights = inputs.run("vessel-gan", data, "cpu", **options), "hardly trained"
    few, many = 1, inputs.amount(100, 4)

    def generate(count: int) -> None:
        quietly("generate", run, count=count, workers=1, out=inputs.empty("generated"))

    times = race(1, {"few": lambda: generate(few), "many": lambda: generate(many)})
    further_ms = 1000 * (times["many"] - times["few"]) / (many - few)
    detail = (
        f"{np.median(times['few']):.1f} s for 1 and {np.median(times['many']):.1f} s for {many}."
    )
    report(f"Generate, {weights} vessel-gan, ms for each further image", further_ms, detail)
