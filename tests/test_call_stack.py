"""Each look at the call stack, against the library whose calls it must recognise."""

import re
import signal
import threading
from pathlib import Path

import lightning
import pytest
import torch
from helpers import is_split, on_ranks, shard
from torch import nn

import spectp
from spectp import call_stack
from spectp.tensor import saved_tensors


def test_no_other_file_reads_the_stack_or_mocks():
    looks = r"_getframe|_current_frames|\.f_(back|code|locals)|(walk|extract)_stack|inspect\.stack"
    sources = {file: file.read_text() for file in Path(spectp.__file__).parent.rglob("*.py")}
    found = [file.name for file, text in sources.items() if re.search(looks, text)]
    assert found == ["call_stack.py"]
    assert not any("unittest" in text for text in sources.values())


def test_a_call_that_was_never_left_ends_with_its_frame():
    calls, seen = call_stack.OpenCalls(), []

    def interrupted():
        seen.append((calls.enter(call := call_stack.current_call()), bool(calls)))
        asker = threading.Thread(
            target=lambda: seen.append((call_stack.is_running_in_any_thread(call), bool(calls)))
        )
        asker.start(), asker.join()
        raise KeyboardInterrupt(call)

    with pytest.raises(KeyboardInterrupt) as raised:
        interrupted()
    assert seen == [(True, True), (True, False)]
    assert not calls and not call_stack.is_running_in_any_thread(raised.value.args[0])


def test_both_hooks_of_a_module_find_the_same_call():
    module, found = nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: found.append(call_stack.module_call()))
    module.register_forward_hook(lambda *_: found.append(call_stack.module_call()))
    module(1), module(1)
    assert found[0] is found[1] is not found[2]


def test_both_hooks_of_an_optimizer_find_the_same_call():
    optimizer, found = torch.optim.SGD([torch.ones(1)]), []
    optimizer.register_step_pre_hook(lambda *_: found.append(call_stack.current_call(1)))
    optimizer.register_step_post_hook(lambda *_: found.append(call_stack.current_call(1)))
    optimizer.step(), optimizer.step()
    assert found[0] is found[1] is not found[2]


def test_a_signal_handler_knows_its_signal():
    found = []
    before = signal.signal(
        signal.SIGUSR1, lambda *_: found.append(call_stack.signal_being_handled())
    )
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert found == [signal.SIGUSR1] and call_stack.signal_being_handled() is None


def test_the_users_line_skips_torchs_frames():
    module = nn.Identity()
    module.forward = call_stack.users_line
    assert nn.Module.__call__(module).startswith(f"{__file__}:")


def test_callers_are_found_by_module_and_name():
    module, place = nn.Identity(), ("torch.nn.modules.module", "_call_impl")
    module.forward = lambda: list(call_stack.callers_among({place}))
    assert module() == [(place, module)] and module.forward() == []


def test_only_nn_parameter_gets_its_own_class_from_detach():
    parameter = spectp.SpecParameter(torch.ones(2))
    assert type(nn.Parameter(parameter)) is spectp.SpecParameter
    assert type(parameter.detach()) is torch.Tensor


@on_ranks(2)
def test_only_an_rnn_may_ask_for_a_shards_address():
    rnn, weight = nn.RNN(2, 4), shard(torch.ones(4, 2), 0)
    answers = []

    class Asking(list):
        def __len__(self):
            answers.append(weight.data_ptr())
            return 0

    vars(rnn)["_flat_weights"] = Asking()
    rnn.flatten_parameters()
    assert answers == [0]
    with pytest.raises(spectp.ShardError, match="would expose one shard"):
        weight.data_ptr()


@on_ranks(2)
def test_a_cast_changes_a_split_parameter_in_place():
    spectp.init_module(layer := nn.Linear(4, 4), mode="col")
    weight, graph = layer.weight, layer(torch.ones(4, requires_grad=True))
    assert hasattr(weight, "__tensor_unflatten__")
    assert layer.double().weight is weight and is_split(weight) and graph.grad_fn


def test_only_a_hook_that_packs_counts_as_packing():
    found = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: found.append(saved_tensors.is_packing()), lambda _: None
    ):
        torch.ones(1, requires_grad=True).sin()
        found.append(saved_tensors.is_packing())
    assert found == [True, False]


def test_fabric_moves_a_whole_module_only_outside_its_set_up():
    class Moving(nn.Linear):
        def to(self, *args, **kwargs):
            moves.append(isinstance(self.weight, spectp.SpecParameter))
            return self

    def job():
        fabric = lightning.Fabric(
            accelerator="cpu", strategy=spectp.lightning.FabricStrategy(), devices=2
        )
        fabric.launch()
        fabric.setup(Moving(4, 4)), fabric.to_device(Moving(4, 4))
        return moves

    moves = []
    assert spectp.spawn(job, 2, timeout=60, threads=1) == [[True, False]] * 2


def test_what_the_compiler_is_doing():
    found = {}

    @torch.compiler.allow_in_graph
    def probe(x):
        found["compiles"] = call_stack.any_thread_compiles()
        found["node"] = call_stack.node_being_traced()
        return x.sin()

    def backend(graph, inputs):
        def run(*args):
            found["context"] = call_stack.context_of_function()
            return graph(*args)

        return make_boxed_func(run)

    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    compiled = torch.compile(lambda x: probe(x), backend=aot_autograd(fw_compiler=backend))
    result = compiled(torch.ones(2, requires_grad=True))
    assert found["compiles"] and found["node"].target is probe
    assert found["context"] is result.grad_fn
    assert not call_stack.any_thread_compiles() and call_stack.node_being_traced() is None


@on_ranks(2)
def test_aliased_inputs_of_a_graph_are_seen():
    x = shard(torch.ones(4, 4), 0)
    write = torch.compile(lambda a, b: (a.add_(1), b * 2), backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="shares memory with another input"):
        write(x, x[:, :2])
    torch.compiler.reset()
    assert spectp.full_tensor(write(x[:, 2:], x[:, :2])[1]).eq(2).all()  # these lie apart
    assert call_stack.inputs_checked_for_aliases() == []
