"""The many ways of writing a loop in plain PyTorch: each must give its own steps and samples."""

import copy
import gc
import itertools
import pickle
import queue
import threading
import time
import warnings

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, IterableDataset  # noqa: E402

# For each loop: the steps, the samples in one, and a word of the rule that should find them.
LOOPS = {}


def loop(steps=12, samples=4, rule="optimizer"):
    def register(function):
        LOOPS[function.__name__] = function, steps, samples, rule
        return function

    return register


def data(batches=12, size=4, **options):
    return DataLoader(torch.randn(batches * size, 3), size, **options)


def trainer(model=None):
    model = model or nn.Linear(3, 3)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@loop(6, 8)
def accumulation_without_a_loader():
    model, optimizer = trainer()
    for step in range(6):
        with torch.no_grad():
            for _ in range(5 * (step % 2)):
                model(torch.randn(50, 3))
        for _ in range(2):
            model(torch.randn(4, 3)).sum().backward()
        optimizer.step()


@loop()
def accumulation_by_splitting_the_batch():
    model, optimizer = trainer()
    for x in data():
        for half in x.chunk(2):
            model(half).sum().backward()
        optimizer.step()


@loop()
def an_optimizer_called_for_each_group():
    model, optimizer = trainer()
    for x in data():
        model(x).sum().backward()
        for _ in range(3):
            optimizer.step()


@loop()
def an_optimizer_for_each_weight_inside_the_backward_pass():
    model = nn.Linear(3, 3)
    optimizers = {weight: torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda w: optimizers[w].step())
    for x in data():
        model(x).sum().backward()


@loop()
def a_gan():
    (generator, first), (critic, second) = trainer(nn.Linear(2, 3)), trainer(nn.Linear(3, 1))
    for real in data():
        fake = generator(torch.randn(4, 2))
        update(second, (critic(fake.detach()) - critic(real)).mean())
        update(first, -critic(fake).mean())


@loop()
def two_passes_over_each_batch():
    model, optimizer = trainer()
    for x in data():
        model(x).sum().backward()
        update(optimizer, model(x).sum())


@loop()
def a_teacher_and_checkpointed_activations():
    from torch.utils.checkpoint import checkpoint

    (model, optimizer), teacher = trainer(), nn.Linear(3, 3).eval()
    for x in data():
        with torch.no_grad():
            target = teacher(x)
        guess = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        update(optimizer, (guess - target).square().mean())


@loop()
def evaluations_before_and_between_with_gradients_left_on():
    (model, optimizer), validation = trainer(), data(7, 10)
    for step, x in enumerate(data()):
        for batch in validation if step % 4 == 0 else ():
            model.eval()(batch)
        update(optimizer, model.train()(x).sum())


@loop()
def a_cycled_loader():
    model, optimizer = trainer()
    for x in itertools.islice(itertools.cycle(data(5)), 12):
        update(optimizer, model(x).sum())


@loop()
def a_new_iterator_for_every_batch():
    (model, optimizer), loader = trainer(), data()
    for _ in range(12):
        update(optimizer, model(next(iter(loader))).sum())


@loop()
def a_dataset_that_makes_its_own_batches():
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"name": "x", "x": torch.randn(4, 3)} for _ in range(12))

    model, optimizer = trainer()
    for batch in DataLoader(Stream(), batch_size=None):
        update(optimizer, model(batch["x"]).sum())


@loop()
def the_sequence_before_the_batch():
    model, optimizer = trainer(nn.GRU(3, 3))
    for x in DataLoader(torch.randn(48, 9, 3), 4, collate_fn=lambda rows: torch.stack(rows, 1)):
        update(optimizer, model(x)[0].sum())


@loop()
def graphs_joined_into_one():
    model, optimizer = trainer()
    for nodes in DataLoader(
        [torch.randn(2 + n % 5, 3) for n in range(48)], 4, collate_fn=torch.cat
    ):
        update(optimizer, model(nodes).sum())


def texts(count):
    return [torch.ones(5 + 7 * n % 23, dtype=torch.long) for n in range(count)]


@loop(12, 12)
def micro_batches_of_many_lengths_fetched_together_and_cut_short():
    (model, optimizer), pad = trainer(nn.Embedding(2, 3)), nn.utils.rnn.pad_sequence
    batches = iter(DataLoader(texts(144), 2, collate_fn=lambda rows: pad(rows, batch_first=True)))
    while together := list(itertools.islice(batches, 6)):
        for ids in together:
            model(ids[:, :7] if ids.shape[1] % 2 else ids).sum().backward()
        optimizer.step()


@loop()
def texts_packed_into_one_row_under_accelerate():
    shard = pytest.importorskip("accelerate.data_loader").DataLoaderShard
    model, optimizer = trainer(nn.Embedding(2, 3))
    for ids in shard(texts(48), batch_size=4, collate_fn=lambda rows: torch.cat(rows)[None]):
        update(optimizer, model(ids).sum())


@loop()
def inputs_and_labels_from_two_loaders():
    model, optimizer = trainer()
    for x, y in zip(data(), DataLoader(torch.ones(48, 1), 4), strict=True):
        update(optimizer, (model(x) * y).sum())


@loop()
def a_thread_that_fetches_ahead():
    (model, optimizer), ready = trainer(), queue.Queue(3)
    threading.Thread(target=lambda: [ready.put(x) for x in data()], daemon=True).start()
    for _ in range(12):
        update(optimizer, model(ready.get()).sum())


@loop()
def batches_loaded_beforehand():
    model, optimizer = trainer()
    for x in list(data()):
        update(optimizer, model(x).sum())


@loop(6, 4)
def every_other_batch_thrown_away():
    model, optimizer = trainer()
    for x in itertools.islice(data(), 1, None, 2):
        update(optimizer, model(x).sum())


@loop()
def a_model_called_by_its_forward_method():
    model, optimizer = trainer(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    for _ in range(12):
        update(optimizer, model.forward(torch.randn(4, 3)).sum())


@loop()
def a_model_that_is_copied_saved_and_traced_on_the_way():
    model, optimizer = trainer(nn.Sequential(nn.Linear(3, 3), nn.ReLU()))
    for step, x in enumerate(data()):
        update(optimizer, model(x).sum())
        if step == 5:
            pickle.loads(pickle.dumps((copy.deepcopy(model), optimizer)))
            assert len(torch.fx.symbolic_trace(model).graph.nodes) == 4
            with warnings.catch_warnings(action="ignore"):
                torch.jit.script(model)


@loop(rule="weights")
def an_update_by_hand():
    weight = torch.randn(3, requires_grad=True)
    for x in data():
        (x @ weight).sum().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad


# The last update shows only when more work follows it.
@loop(11, rule="weights")
def an_update_by_hand_from_autograd_grad():
    weight = torch.randn(3, requires_grad=True)
    for x in data():
        [gradient] = torch.autograd.grad((x @ weight).sum(), [weight])
        weight = (weight - 0.01 * gradient).detach().requires_grad_()


@loop(11, rule="weights")
def an_update_by_hand_without_a_loader():
    model = nn.Linear(3, 3)
    for _ in range(12):
        model(torch.randn(4, 3)).sum().backward()
        for weight in model.parameters():
            weight.data.sub_(0.01 * weight.grad)


@loop(rule="DataLoader")
def inference():
    model = nn.Linear(3, 3).eval()
    with torch.inference_mode():
        for x in data():
            model(x)


@loop(rule="DataLoader")
def generating_token_by_token_from_prompts():
    model = nn.Embedding(5, 3).eval()
    for prompts in DataLoader(["some text"] * 48, 4):
        with torch.no_grad():
            for length in range(1, 4):
                model(torch.zeros(len(prompts), length, dtype=torch.long))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_its_own_steps_and_samples(watched, name):
    function, steps, samples, rule = LOOPS[name]
    with watched() as seen:
        function()
    run = seen.run
    assert (run.steps_done, run.samples_per_step) == (steps, samples)
    assert rule in run.step_rule
    assert run.witness.disagreement is None


def test_a_short_last_batch_counts_for_what_it_holds(watched):
    with watched(samples_per_step=4) as seen:
        model, optimizer = trainer()
        for _ in range(4):
            for x in DataLoader(torch.randn(5, 3), 4):
                update(optimizer, model(x).sum())
    assert (seen.run.samples_per_step, seen.run.steps_per_epoch) == (2.5, 2)
    assert seen.run.measurement_warnings == []


def test_tokens_are_counted_and_class_labels_are_not(watched):
    with watched() as text:
        model, optimizer = trainer(nn.Embedding(5, 3))
        for ids in DataLoader(torch.randint(5, (48, 17)), 4):
            update(optimizer, model(ids[:, :-1]).sum())
    assert text.run.foms["tokens_per_s"] == pytest.approx(16 * text.run.foms["samples_per_s"])
    with watched() as table:
        model, optimizer = trainer()
        for counts in DataLoader(torch.randint(5, (48, 3)), 4):
            update(optimizer, model(counts.float()).sum())
    assert table.run.foms["tokens_per_s"] is None


@pytest.mark.parametrize("way", ["autograd", "scaler", "sharded"])
def test_the_loss_is_unscaled_and_a_skipped_step_counts(watched, way):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with watched() as seen:
            (model, optimizer), own = trainer(), []
            kind = ShardedGradScaler if way == "sharded" else torch.amp.GradScaler
            scaler = kind("cpu", enabled=way != "autograd")
            for step, x in enumerate(data()):
                loss = model(x).square().mean()
                torch.autograd.backward(scaler.scale(loss))
                if way != "autograd" and step % 3 == 0:
                    model.bias.grad[0] = torch.inf
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                own.append(loss.item())
    finally:
        torch.distributed.destroy_process_group()
    assert seen.run.losses["loss"].tolist() == pytest.approx(own)
    assert (seen.run.steps_done, seen.run.samples_per_step) == (12, 4)


def test_a_stated_count_that_the_job_belies_is_named_by_the_second_witness(watched):
    with watched(samples_per_step=8) as seen:
        a_gan()
    witness = seen.run.witness
    assert witness.samples_per_s == pytest.approx(seen.run.foms["samples_per_s"] / 2)
    assert "says 8, and each replica was seen to take 4" in witness.disagreement


def test_slow_steps_are_named_by_their_cause(watched, tmp_path):
    class Slow:
        def __reduce__(self):
            time.sleep(0.4)
            return int, ()

    class Garbage:
        def __del__(self):
            time.sleep(0.4)

    with watched() as seen:
        model, optimizer = trainer()
        for step, x in enumerate(data(20), 1):
            if step == 5:
                torch.save(Slow(), tmp_path / "checkpoint.pt")
            if step == 9:
                garbage = Garbage()
                garbage.cycle, garbage = garbage, None
                gc.collect(0)
            with torch.no_grad():
                for batch in data(3) if step == 13 else ():
                    time.sleep(0.2)
                    model(batch)
            time.sleep(0.4 * (step == 17))
            update(optimizer, model(x).sum())
    causes = {outlier.step: outlier.causes for outlier in seen.run.spread.outliers}
    assert [causes[step] for step in (5, 9, 13, 17)] == [
        ["checkpoint"],
        ["garbage collection"],
        ["evaluation"],
        ["unexplained"],
    ]
    assert seen.run.spread.p50_s < 0.4 <= seen.run.spread.max_s


def test_a_recompilation_is_named_and_the_timer_causes_none(watched):
    graphs = []

    def slow_backend(graph, inputs):
        graphs.append(graph)
        time.sleep(0.4)
        return graph

    with watched(profile=True) as seen:
        model, optimizer = trainer()
        compiled = torch.compile(model, backend=slow_backend, dynamic=False, fullgraph=True)
        for step in range(1, 17):
            update(optimizer, compiled(torch.randn(5 if step == 12 else 4, 3)).sum())
    torch.compiler.reset()
    causes = {outlier.step: outlier.causes for outlier in seen.run.spread.outliers}
    assert (len(graphs), causes[12][0], seen.run.samples_per_step) == (2, "recompilation", 4.1)


class Dawdle(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        time.sleep(0.03)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.06)
        return gradient


class Dawdler(nn.Module):
    def forward(self, x):
        return Dawdle.apply(x)


def test_a_step_is_split_by_phase_by_module_and_by_the_users_own_line(watched):
    def collate(rows):
        time.sleep(0.04)
        return torch.stack(rows)

    with watched(profile=True) as seen:
        model, optimizer = trainer(nn.Sequential(nn.Linear(3, 3), Dawdler(), nn.Linear(3, 3)))
        for x in data(8, collate_fn=collate):
            update(optimizer, model(x).sum())
            threading.Event().wait(0.05)
    found = seen.run.breakdown
    phases, modules = found.phases.set_index("phase")["ms"], found.modules.set_index("module")
    assert all(phases[["forward", "loader", "other", "backward"]] >= [30, 40, 50, 60])
    assert found.phases["share"].sum() == pytest.approx(1)
    assert modules.loc["1", "kind"] == "Dawdler"
    assert all(modules.loc["1", ["forward_ms", "backward_ms"]] >= [30, 60])
    assert modules.loc["Sequential", "ms"] == pytest.approx(modules["own_ms"].sum())
    # The wait is in the standard library, and is charged to the line that called it.
    path, _, number = found.lines.query("phase == 'other'")["line"].iloc[0].rpartition(":")
    with open(path) as script:
        assert "Event().wait" in script.readlines()[int(number) - 1]


def test_what_a_job_uses_is_recorded_for_the_levers(watched):
    with watched() as seen, warnings.catch_warnings(action="error"):
        model = nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for x in DataLoader(torch.randn(8, 2, 4, 4), 2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).sum()
            update(optimizer, loss)
            schedule.step()
    expected = {"optimizer": "AdamW", "optimizer_fused": True, "autocast": "bfloat16"}
    expected |= {"channels_last": True, "convolutions": True, "ddp": False, "parameters": 38}
    assert seen.run.observed.items() >= (expected | {"loader_workers": 0}).items()
    assert "test_loops.py:" in seen.run.observed["built_at"]["loader"]
