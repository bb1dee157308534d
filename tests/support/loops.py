"""Training loops in the shapes that tutorials and well-known repositories use.

Each makes 20 steps, as a rule in 4 epochs, and returns the modules that it has trained.
"""

import copy
import gc
import itertools
import multiprocessing
import os
import random
import threading
from collections import deque

import numpy as np
import torch
import torchmetrics
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data
from tqdm import tqdm

import tracker
from support.processes import wait_for
from tracker_plugins.checkpoint import Checkpointer

EXACT, WARNS = {}, {}
WITHOUT_EPOCHS = (
    "random_batches_without_epochs",
    "endless_generator",
    "reader_with_a_position",
    "replay_buffer",
)


def exact(shape):
    EXACT[shape.__name__] = shape
    return shape


def warns(text):
    def register(shape):
        WARNS[shape.__name__] = (shape, text)
        return shape

    return register


def rows():
    return torch.randn(20, 4, generator=torch.Generator().manual_seed(1))


def seeded(seed=42):
    return torch.Generator().manual_seed(seed)


def loader(dataset=None, **options):
    options = options if "sampler" in options else {"shuffle": True} | options
    return data.DataLoader(rows() if dataset is None else dataset, 4, **options)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.BatchNorm1d(4), nn.Linear(4, 1))


def begin(run, model=None, make=lambda model: optim.Adam(model.parameters(), 0.01)):
    model = model or network()
    run.attach(model=model, optimizer=(optimizer := make(model)))
    return model, optimizer


def learn(run, model, optimizer, x):
    optimizer.zero_grad()
    (loss := (model(x) - 1).square().mean()).backward()
    optimizer.step()
    run.log(loss=loss)


def each_epoch(run, batches, top=lambda model, optimizer, epoch: None, **options):
    """``batches`` gives the data for an epoch, and ``top`` runs before it."""
    model, optimizer = begin(run, **options)
    for epoch in run.epochs(4):
        top(model, optimizer, epoch)
        for x in run.steps(batches()):
            learn(run, model, optimizer, x)
    return model


class Noisy(data.Dataset):
    def __init__(self, draw=lambda: torch.rand(()) + random.random() + np.random.rand()):
        self.rows, self.draw = rows(), draw

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.draw()


# Ways to feed the loop


@exact
def shuffled_loader(run):
    batches = loader()
    return each_epoch(run, lambda: batches)


@exact
def loader_with_augmentation(run):
    batches = loader(Noisy())
    return each_epoch(run, lambda: batches)


@exact
def loader_with_workers(run):
    batches = loader(Noisy(), num_workers=1)
    return each_epoch(run, lambda: batches)


@exact
def loader_with_a_generator(run):
    batches = loader(generator=seeded())
    return each_epoch(run, lambda: batches)


@exact
def new_loader_and_generator_each_epoch(run):
    return each_epoch(run, lambda: loader(generator=seeded()))


@exact
def new_loader_on_one_generator(run):
    generator = seeded()
    return each_epoch(run, lambda: loader(generator=generator))


@exact
def generator_seeded_again_each_epoch(run):
    batches = loader(generator=seeded())
    return each_epoch(run, lambda: batches, lambda *_: batches.generator.manual_seed(42))


@exact
def loaders_by_phase_with_one_seed(run):
    model, optimizer = begin(run)
    loaders = {phase: loader(generator=seeded()) for phase in ("train", "valid")}
    for _ in run.epochs(4):
        for phase, batches in loaders.items():
            model.train(phase == "train")
            for x in run.steps(batches, phase, limit=5 if phase == "train" else 2):
                learn(run, model, optimizer, x) if model.training else run.log(loss=x.sum())
    return model


@exact
def weighted_sampler(run):
    batches = loader(sampler=data.WeightedRandomSampler(range(1, 21), 20))
    return each_epoch(run, lambda: batches)


@exact
def distributed_sampler_with_set_epoch(run):
    batches = loader(sampler=(sampler := data.DistributedSampler(rows(), 1, 0)))
    return each_epoch(run, lambda: batches, lambda _, __, epoch: sampler.set_epoch(epoch))


@exact
def progress_bar(run):
    batches = loader()
    return each_epoch(run, lambda: tqdm(batches, disable=True))


@exact
def tensor_of_batches(run):
    batches = rows().reshape(5, 4, 4)
    return each_epoch(run, lambda: batches)


@exact
def fixed_list(run):
    batches = list(rows().split(4))
    return each_epoch(run, lambda: batches)


@exact
def new_permutation_each_epoch(run):
    (model, optimizer), x = begin(run), rows()
    for _ in run.epochs(4):
        order = torch.randperm(20)
        for first in run.steps(range(0, 20, 4)):
            learn(run, model, optimizer, x[order[first : first + 4]])
    return model


@exact
def random_batches_without_epochs(run):
    (model, optimizer), x = begin(run), rows()

    def get_batch():
        return x[torch.randint(20, (4,))]

    for _ in run.steps(range(20)):
        learn(run, model, optimizer, get_batch())
        if run.step % 5 == 0:
            for _ in run.steps(range(2), "valid"):
                run.log(loss=get_batch().sum() - run.step * 100)
    return model


@exact
def preview_and_running_loss(run):
    (model, optimizer), batches, history = begin(run), loader(), []
    preview = iter(batches)
    x = next(preview)
    for _ in run.epochs(4):
        total = 0.0
        for index, x in enumerate(run.steps(batches)):
            learn(run, model, optimizer, x)
            total += index
            history.append(total)
    return model


@warns("'batches' is reordered")
def list_shuffled_in_place(run):
    batches = list(rows().split(4))
    return each_epoch(run, lambda: batches, lambda *_: random.shuffle(batches))


@warns("'order' is reordered")
def indices_shuffled_in_place(run):
    (model, optimizer), x, order = begin(run), rows(), np.arange(20)
    for _ in run.epochs(4):
        np.random.shuffle(order)
        for first in run.steps(range(0, 20, 4)):
            learn(run, model, optimizer, x[order[first : first + 4]])
    return model


@warns("'x' is reordered")
def tensor_permuted_again_and_again(run):
    (model, optimizer), x = begin(run), rows()
    for _ in run.epochs(4):
        x = x[torch.randperm(20)]
        for batch in run.steps(x.split(4)):
            learn(run, model, optimizer, batch)
    return model


@warns("'batches' is an iterator")
def next_inside_steps(run):
    model, optimizer = begin(run)
    for _ in run.epochs(4):
        batches = iter(loader())
        for _ in run.steps(range(5)):
            learn(run, model, optimizer, next(batches))
    return model


@warns("'batches' is an iterator")
def endless_generator(run):
    def forever():
        while True:
            yield from loader()

    (model, optimizer), batches = begin(run), forever()
    for _ in run.steps(range(20)):
        learn(run, model, optimizer, next(batches))
    return model


@warns("'unlabelled' is an iterator")
def second_loader_in_a_cycle(run):
    (model, optimizer), unlabelled = begin(run), itertools.cycle(rows().split(10))
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, torch.cat([x, next(unlabelled)]))
    return model


@warns("no state_dict")
def zip_of_loaders(run):
    return each_epoch(run, lambda: map(torch.cat, zip(loader(), loader(), strict=True)))


@warns("persistent workers")
def persistent_workers(run):
    batches = loader(Noisy(), num_workers=1, persistent_workers=True)
    return each_epoch(run, lambda: batches)


@warns("'noise' is a random generator")
def dataset_with_its_own_generator(run):
    noise = np.random.default_rng(0)
    batches = loader(Noisy(lambda: noise.random()))
    return each_epoch(run, lambda: batches)


class OnDevice:
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (x.to("cpu") for x in self.batches)


@exact
def loader_inside_a_wrapper(run):
    batches = OnDevice(loader())
    return each_epoch(run, lambda: batches)


@warns("generator' is a random generator")
def loader_with_a_generator_inside_a_wrapper(run):
    batches = OnDevice(loader(generator=seeded()))
    return each_epoch(run, lambda: batches)


class Tokens:
    def __init__(self):
        self.rows, self.position = rows(), 0

    def next_batch(self):
        self.position = (self.position + 1) % 17
        return self.rows[self.position : self.position + 4]


@warns("'tokens' keeps a position")
def reader_with_a_position(run):
    (model, optimizer), tokens = begin(run), Tokens()
    for _ in run.steps(range(20)):
        learn(run, model, optimizer, tokens.next_batch())
    return model


@warns("'memory' collects samples")
def replay_buffer(run):
    (model, optimizer), memory = begin(run), deque(maxlen=8)
    for _ in run.steps(range(20)):
        memory.append((torch.randn(4, 4), 1.0))
        learn(run, model, optimizer, random.choice(memory)[0])
    return model


# Ways to update the model


def scheduled(run, make, *, each_step=False, attach=True):
    model, optimizer = begin(run)
    scheduler = make(optimizer)
    if attach:
        run.attach(scheduler=scheduler)
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
            if each_step:
                scheduler.step()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(run.last_pass.means["loss"])
        elif not each_step:
            scheduler.step()
    return model


@exact
def scheduler_each_epoch(run):
    return scheduled(run, lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))


@exact
def one_cycle_each_step(run):
    return scheduled(run, lambda each: lr_scheduler.OneCycleLR(each, 0.1, 21), each_step=True)


@exact
def plateau_scheduler(run):
    return scheduled(run, lambda each: lr_scheduler.ReduceLROnPlateau(each, "max", patience=0))


@exact
def warmup_then_cosine(run):
    model, optimizer = begin(run)
    warmup = lr_scheduler.LinearLR(optimizer, total_iters=7)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, 13)
    run.attach(scheduler=(scheduler := lr_scheduler.SequentialLR(optimizer, [warmup, cosine], [7])))
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
            scheduler.step()
    return model


@exact
def learning_rate_set_by_hand(run):
    def adjust(model, optimizer, epoch):
        optimizer.param_groups[0]["lr"] *= 0.5

    return each_epoch(run, loader, adjust)


@warns("'scheduler' changes during training")
def scheduler_not_attached(run):
    return scheduled(run, lambda each: lr_scheduler.CosineAnnealingLR(each, 4), attach=False)


@warns("'optimizer' changes during training")
def optimizer_not_attached(run):
    run.attach(model=(model := network()))
    optimizer = optim.Adam(model.parameters())
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
    return model


@warns("'global_step' counts steps")
def step_counter_of_its_own(run):
    (model, optimizer), global_step = begin(run), 0
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            global_step += 1
            optimizer.param_groups[0]["lr"] = 0.1 / global_step
            learn(run, model, optimizer, x)
    return model


@exact
def mixed_precision_with_clipping(run):
    model, optimizer = begin(run)
    run.attach(scaler=(scaler := torch.amp.GradScaler("cpu", growth_interval=3)))
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


@exact
def accumulation_by_run_batch(run):
    model, optimizer = begin(run)
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            model(x).square().mean().backward()
            if run.batch % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


@warns("run.batch")
def accumulation_by_enumerate(run):
    model, optimizer = begin(run)
    for _ in run.epochs(4):
        for index, x in enumerate(run.steps(loader())):
            model(x).square().mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


@exact
def closure_optimizer(run):
    model, optimizer = begin(run, make=lambda model: optim.LBFGS(model.parameters(), 0.1, 2))
    for _ in run.epochs(4):
        for x in run.steps(loader()):

            def closure(x=x):
                optimizer.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            optimizer.step(closure)
    return model


@exact
def channels_last_with_a_fused_optimizer(run):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    images = torch.randn(5, 2, 3, 5, 5)
    fused = lambda model: optim.AdamW(model.parameters(), fused=True)  # noqa: E731
    return each_epoch(run, lambda: images, model=model, make=fused)


@exact
def two_networks_and_two_optimizers(run):
    maker, critic = nn.Linear(4, 4), network()
    makers, critics = optim.Adam(maker.parameters()), optim.Adam(critic.parameters())
    run.attach(maker=maker, critic=critic, makers=makers, critics=critics)
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, critic, critics, torch.cat([x, maker(torch.randn(4, 4)).detach()]))
            learn(run, critic, makers, maker(torch.randn(4, 4)))
    return nn.ModuleList([maker, critic])


@exact
def averaged_weights(run):
    model, optimizer = begin(run)
    run.attach(average=(average := swa_utils.AveragedModel(model)))
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
            average.update_parameters(model)
    return average


@warns("'teacher' changes during training")
def teacher_not_attached(run):
    model, optimizer = begin(run)
    teacher = copy.deepcopy(model)
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
            for own, new in zip(teacher.parameters(), model.parameters(), strict=True):
                own.data.lerp_(new.data, 0.1)
    return teacher


@exact
def frozen_teacher(run):
    teacher = nn.Linear(4, 4).eval()
    return each_epoch(run, lambda: [teacher(x).detach() for x in loader()])


@warns("'hidden' is carried from step to step")
def recurrent_state(run):
    model, optimizer = begin(run, nn.GRUCell(4, 4))
    for _ in run.epochs(4):
        hidden = torch.zeros(4, 4)
        for x in run.steps(rows().split(4)):
            hidden = model(x, hidden.detach())
            hidden.sum().backward()
            optimizer.step()
    return model


@exact
def attached_metric(run):
    model, optimizer = begin(run)
    run.attach(mean=(mean := torchmetrics.MeanMetric()), all=(every := torchmetrics.CatMetric()))
    for _ in run.epochs(4):
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
            mean.update(x.max())
            every.update(x.min())
        run.log(mean=mean.compute(), total=every.compute().sum())
        mean.reset()
    return model


# Training in stages


def at_epoch_two(run, change, **options):
    return each_epoch(run, loader, lambda *parts: parts[2] == 2 and change(*parts[:2]), **options)


@exact
def layer_unfrozen_at_an_epoch(run):
    (model := network())[0].requires_grad_(False)
    return at_epoch_two(run, lambda model, _: model[0].requires_grad_(True), model=model)


@exact
def batch_norm_frozen_at_an_epoch(run):
    return at_epoch_two(run, lambda model, _: model[2].eval())


@exact
def dropout_changed_at_an_epoch(run):
    return at_epoch_two(run, lambda model, _: setattr(model[1], "p", 0.5))


@exact
def parameter_group_added_at_an_epoch(run):
    def add(model, optimizer):
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})

    return at_epoch_two(run, add, make=lambda model: optim.Adam(model[3].parameters()))


@exact
def optimizer_replaced_at_an_epoch(run):
    model, optimizer = begin(run, make=lambda model: optim.Adam(model[3].parameters()))
    for epoch in run.epochs(4):
        if epoch == 2:
            run.attach(optimizer=(optimizer := optim.SGD(model.parameters(), 0.01, 0.9)))
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
    return model


@exact
def second_stage_with_a_new_optimizer(run):
    model = network()
    for epochs, part in ((2, model[3]), (4, model)):
        run.attach(model=model, optimizer=(optimizer := optim.Adam(part.parameters())))
        for _ in run.epochs(epochs):
            for x in run.steps(loader()):
                learn(run, model, optimizer, x)
    return model


@exact
def second_stage_with_another_group(run):
    model, optimizer = begin(run, make=lambda model: optim.Adam(model[3].parameters()))
    for epochs in (2, 4):
        if epochs == 4:
            optimizer.add_param_group({"params": model[0].parameters()})
        for _ in run.epochs(epochs):
            for x in run.steps(loader()):
                learn(run, model, optimizer, x)
    return model


@warns("'average' was made in an epoch that a resume skips")
def object_attached_at_an_epoch(run):
    model, optimizer = begin(run)
    for epoch in run.epochs(4):
        if epoch == 1:
            run.attach(average=swa_utils.AveragedModel(model))
        for x in run.steps(loader()):
            learn(run, model, optimizer, x)
    return model


@warns("'model' was replaced by another model")
def folds_in_one_run(run):
    models = nn.ModuleList()
    for fold in (1, 2, 3, 4):
        model, optimizer = begin(run)
        for _ in run.epochs(fold):
            for x in run.steps(loader()):
                learn(run, model, optimizer, x)
        models.append(model)
    return models


# Running them


class Interrupter:
    def __init__(self, step, number):
        self.step, self.number = step, number

    @tracker.hookimpl
    def on_step(self, run, progress):
        if progress.phase == "train" and run.step == self.step:
            wait_for(lambda: all(each.name != "tracker-save" for each in threading.enumerate()))
            os.kill(os.getpid(), self.number)


def train(name, run_dir, interruption=None, save_every=None):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    plugins = [Checkpointer(Checkpointer.Options(last_every_steps=save_every))]
    plugins += [Interrupter(*interruption)] if interruption else []
    with tracker.start(run_dir, plugins=plugins) as run:
        return (EXACT.get(name) or WARNS[name][0])(run).state_dict()


def interrupt_all(folder, interruptions):
    train("shuffled_loader", folder / "warm-up")
    gc.collect()
    gc.freeze()  # or each child's first collection would copy all of its parent's pages
    context = multiprocessing.get_context("fork")
    for name, (interruption, save_every) in itertools.product([*EXACT, *WARNS], interruptions):
        if name not in WITHOUT_EPOCHS and save_every == 5:
            save_every = None  # so that the checkpoint is the one after the epoch's last line
        attempt = context.Process(
            target=train, args=(name, folder / name, interruption, save_every)
        )
        attempt.start()
        attempt.join()
        assert attempt.exitcode in (-interruption[1], 128 + interruption[1]), name
