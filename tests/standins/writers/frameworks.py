"""Trainings by Hugging Face's Trainer, Lightning, Orbax and Keras. Needs KERAS_BACKEND=torch."""

import asyncio

import jax
import keras
import lightning
import numpy as np
import orbax.checkpoint as ocp
import torch
from fsspec.implementations.local import LocalFileOpener
from keras.src.saving.saving_lib import H5IOStore
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from orbax.checkpoint._src.path.atomicity import AtomicRenameTemporaryPath
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from tests.standins.writers.loops import WIDTH, new_model
from tests.standins.writers.pace import MAX_STEPS, OUT, SCALE, highest, steps_in


class HuggingFace:
    """The Trainer, with any further `TrainingArguments`."""

    def __init__(self, **arguments):
        self._arguments = arguments

    def train(self, pace):
        pace.attach_to_torch()
        shape = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
        arguments = TrainingArguments(
            output_dir=str(OUT),
            max_steps=MAX_STEPS,
            per_device_train_batch_size=1,
            logging_steps=5,
            save_steps=pace.plan.save_steps,
            report_to="none",
            use_cpu=True,
            **self._arguments,
        )
        model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
        samples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * MAX_STEPS
        Trainer(model=model, args=arguments, train_dataset=samples).train()

    def load(self, path):
        torch.load(path / "rng_state.pth", weights_only=False)
        return {
            TrainerState.load_from_json(path / "trainer_state.json").global_step,
            torch.load(path / "scheduler.pt")["last_epoch"],
            *steps_in(torch.load(path / "optimizer.pt")),
            *steps_in(GPT2LMHeadModel.from_pretrained(path.resolve()).state_dict()),
        }

    def newest(self):
        found = get_last_checkpoint(OUT)
        return found and OUT.parent / found


class _Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def training_step(self, batch, _):
        loss = (self.layers(batch) - 1).square().mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Lightning:
    """Lightning's `ModelCheckpoint`, which keeps the newest checkpoint and `last.ckpt`."""

    def train(self, pace):
        pace.attach_to_torch()
        pace.pause_before(LocalFileOpener, "commit", 0.1)
        saver = ModelCheckpoint(OUT, every_n_train_steps=pace.plan.save_steps, save_last=True)
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", logger=False, callbacks=[saver, TQDMProgressBar()]
        )
        trainer.fit(_Module(), torch.utils.data.DataLoader(torch.rand(MAX_STEPS, WIDTH)))

    def load(self, path):
        saved = torch.load(path, weights_only=False)
        return {
            saved["global_step"],
            *steps_in(saved["optimizer_states"][0]),
            *steps_in(_Module.load_from_checkpoint(path).state_dict()),
        }

    def newest(self):
        return highest("last.ckpt")


class Orbax:
    """A JAX loop with Orbax's asynchronous `CheckpointManager`."""

    def train(self, pace):
        finalize = AtomicRenameTemporaryPath.finalize

        async def finalize_slowly(*args, **kwargs):
            await asyncio.to_thread(pace.pause, 0.5)
            await finalize(*args, **kwargs)

        @jax.jit
        def take_step(state, step):
            loss, slope = jax.value_and_grad(lambda w: ((w - 1) ** 2).mean())(state["weights"])
            momentum = 0.9 * state["momentum"] + slope
            state = {"weights": state["weights"] - momentum, "momentum": momentum}
            return loss, jax.tree.map(lambda each: each.at[0, 0].set(step / SCALE), state)

        AtomicRenameTemporaryPath.finalize = finalize_slowly
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        manager = ocp.CheckpointManager(OUT.resolve(), options=options)
        state = {part: np.random.rand(WIDTH, WIDTH).astype("f") for part in ("weights", "momentum")}
        state, last_saved = jax.device_put(state), None
        pace.saving = lambda: last_saved if manager.is_saving_in_progress() else None
        for step in range(1, MAX_STEPS + 1):
            loss, state = take_step(state, step)
            pace.end_step()
            pace.print_step(float(loss))
            if pace.save_is_due:
                manager.save(step, args=ocp.args.StandardSave(state))
                last_saved = step

    def load(self, path):
        with ocp.CheckpointManager(path.parent.resolve()) as manager:
            state = manager.restore(int(path.name), args=ocp.args.StandardRestore())
        return steps_in(jax.device_get(state))

    def newest(self):
        steps = ocp.utils.checkpoint_steps(OUT.resolve())
        return OUT / str(max(steps)) if steps else None


class Keras:
    """Keras's `ModelCheckpoint`, which saves after each epoch. Without `{epoch}`, in place."""

    def __init__(self, name):
        self.name = name

    def train(self, pace):
        def end_step(batch, logs):
            pace.end_step()
            for weight in model.weights:
                weight.value.data[0, 0] = pace.step / SCALE

        pace.pause_before(H5IOStore, "__init__", 0.5)
        pace.pause_before(H5IOStore, "close", 0.5)
        layers = [keras.layers.Dense(WIDTH, use_bias=False) for _ in range(2)]
        model = keras.Sequential([keras.Input((WIDTH,)), *layers])
        model.compile("adam", "mse")
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_end=end_step),
            keras.callbacks.ModelCheckpoint(OUT / self.name),
        ]
        samples = np.random.rand(pace.plan.save_steps, WIDTH)
        epochs = MAX_STEPS // len(samples)
        model.fit(samples, samples, batch_size=1, epochs=epochs, callbacks=callbacks)

    def load(self, path):
        model = keras.saving.load_model(path)
        weights = dict(enumerate(weight.value for weight in model.weights))
        return {int(model.optimizer.iterations.value), *steps_in(weights)}

    def newest(self):
        return highest(self.name.format(epoch="*"))
