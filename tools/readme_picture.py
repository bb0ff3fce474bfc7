"""Draw the README's picture of a schedule: `python tools/readme_picture.py`."""

from pathlib import Path

from devices import virtual_devices
from matplotlib.figure import Figure

PICTURE = Path(__file__).parents[1] / "nbs" / "images" / "schedule.png"
PANELS = {"Without micro-batches, the GPUs take turns": 1, "With micro-batches, the default": "auto"}


def main() -> None:
    vgpu = virtual_devices()
    vgpu.set_device_count(4)
    vgpu.set_capacity(24 * 2**30)

    import full_size
    import well_known
    from fastai.data.core import DataLoaders

    from blurr_mp.all import ModelParallelCallback, deparallelize, hf_learner

    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(len(PANELS))
    with vgpu.hollow():
        for ax, (title, micro_batches) in zip(panels, PANELS.items(), strict=True):
            model = full_size.build("gpt2_xl")
            dls = DataLoaders([well_known.batch(model, [1024] * 16)], [])
            learn = hf_learner(dls, model, cbs=[ModelParallelCallback(micro_batches=micro_batches)]).to_bf16()
            with learn.no_bar(), learn.no_logging():
                learn.fit(1)
            learn.model_parallel.plot_schedule(ax)
            ax.set_title(title, loc="left", fontweight="bold", fontsize=11)
            learn.opt = None
            deparallelize(model)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
