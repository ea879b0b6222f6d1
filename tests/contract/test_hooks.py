import pytest
import torch

import dscompat
from dscompat.shims.runtime.engines import get_parameter_offload
from tests.contract import models
from tests.ranks import on_ranks


def count_hooks(module):
    return sum(len(pre) + len(post) for _, pre, post in models.get_module_state(module))


@pytest.mark.parametrize("engine_type", models.ENGINE_TYPES)
@on_ranks
def test_register_hooks_restores_removed_hooks(engine_type):
    with models.create_engine(engine_type, models.build_config(3)) as engine:
        models.run_steps(engine, engine_type)
        engine.module.head.register_forward_hook(lambda *_: None)
        before = models.get_module_state(engine.module)
        for target in (engine, engine.module):
            dscompat.register_hooks(target)
            dscompat.remove_hooks(target)
            dscompat.remove_hooks(target)
            assert count_hooks(engine.module) == 1
            dscompat.register_hooks(target)
            dscompat.register_hooks(target)
            assert models.get_module_state(engine.module) == before
        if engine_type != "frozen":
            models.train_step(engine, 3)
        models.assert_same_weights(engine, models.build_reference_model(0 if engine_type == "frozen" else 4))


@on_ranks
def test_register_hooks_restores_externally_removed_hooks_with_same_module_ids():
    with models.create_engine("raw", models.build_config(3)) as engine:
        models.run_steps(engine, "raw", 2)
        ids, hook_count = [row[0] for row in models.get_module_state(engine.module)], count_hooks(engine.module)
        get_parameter_offload(engine)._remove_module_hooks()
        dscompat.register_hooks(engine)
        assert [row[0] for row in models.get_module_state(engine.module)] == ids
        assert count_hooks(engine.module) == hook_count
        for seed in (2, 3, 4):
            models.train_step(engine, seed)
        models.assert_same_weights(engine, models.build_reference_model(5))


@pytest.mark.parametrize("engine_type", models.ENGINE_TYPES)
@on_ranks
def test_repeated_unwrap_for_generation_preserves_state(engine_type):
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    with models.create_engine(engine_type, models.build_config(3)) as engine:
        models.run_steps(engine, engine_type)
        expected = models.build_reference_model(0 if engine_type == "frozen" else 3)(models.create_tokens()).detach()

        def take_snapshot():
            modes = [module.training for module in engine.module.modules()]
            return models.get_module_state(engine.module), modes, len(FWD_MODULE_STACK), models.count_tensor_bytes()

        def run_generation(fail, gather):
            with dscompat.unwrap_for_generation(engine, gather=gather) as module, torch.no_grad():
                torch.testing.assert_close(module(models.create_tokens(), fail=fail), expected)

        dscompat.reset_trace_cache(engine)
        get_parameter_offload(models.get_native_engine(engine)).empty_partition_cache()
        before = take_snapshot()
        for iteration in range(100):
            gather = iteration % 10 not in (3, 4)
            if iteration % 7 == 0:
                with pytest.raises(ValueError, match="injected failure"):
                    run_generation(True, gather)
            else:
                run_generation(False, gather)
        assert take_snapshot() == before
        if engine_type != "frozen":
            models.train_step(engine, 3)
            models.assert_same_weights(engine, models.build_reference_model(4))


@pytest.mark.parametrize("engine_type", ["engine", "raw"])
@pytest.mark.parametrize("step_count", range(4))
@on_ranks
def test_reset_trace_cache_works_in_any_trace_state(engine_type, step_count):
    with models.create_engine(engine_type, models.build_config(3)) as engine:
        models.run_steps(engine, engine_type, step_count)
        if step_count == 3:
            models.leave_params_in_flight(engine)
        dscompat.reset_trace_cache(engine)
        dscompat.reset_trace_cache(engine)
        assert not models.list_in_flight_params(engine.module)
        for seed in range(step_count, step_count + 4):
            models.train_step(engine, seed)
        models.assert_same_weights(engine, models.build_reference_model(step_count + 4))


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_disable_no_sync_preserves_training_result(stage):
    with models.create_engine("raw", models.build_config(stage)) as engine:
        dscompat.disable_no_sync(engine.module if stage % 2 else engine)
        with engine.no_sync(), engine.no_sync():
            models.train_step(engine)
        models.assert_same_weights(engine, models.build_reference_model(1))


@pytest.mark.parametrize("stage", [None, 0, 1, 2])
@on_ranks
def test_hook_functions_are_no_ops_below_stage_3(stage):
    module = models.build_reference_model()
    model = (
        module
        if stage is None
        else dscompat.initialize(module, models.build_config(stage), optimizer=models.create_sgd(module))
    )
    before = models.get_module_state(module)
    for function in (dscompat.remove_hooks, dscompat.reset_trace_cache, dscompat.disable_no_sync):
        assert function(model) is None
    with dscompat.unwrap_for_generation(model) as unwrapped, dscompat.gather_params(model):
        assert unwrapped is module
        assert not module.training
    dscompat.register_hooks(model)
    assert module.training
    assert models.get_module_state(module) == before
    models.assert_same_weights(model, models.build_reference_model())


@on_ranks
def test_hook_functions_reject_sharded_module_without_engine():
    with dscompat.zero_init(models.build_config(3)):
        module = models.TinyLM()
    for function in (dscompat.remove_hooks, dscompat.register_hooks, dscompat.reset_trace_cache):
        with pytest.raises(dscompat.ModelError, match="no DeepSpeed engine holds it"):
            function(module)


@on_ranks
def test_engines_in_one_process_are_independent():
    with (
        models.create_engine("engine", models.build_config(3)) as first,
        models.create_engine("frozen", models.build_config(3)) as frozen,
    ):
        with models.create_engine("engine", models.build_config(2)) as second:
            for seed in range(4):
                loss = models.compute_loss(first, seed)
                with dscompat.unwrap_for_generation(frozen) as module:
                    torch.testing.assert_close(
                        module(models.create_tokens()), models.build_reference_model()(models.create_tokens())
                    )
                frozen(models.create_tokens())
                models.train_step(second, seed)
                first.backward(loss)
                first.step()
        for engine, step_count in ((first, 4), (second, 4), (frozen, 0)):
            models.assert_same_weights(engine, models.build_reference_model(step_count))


@pytest.mark.parametrize("reference_timing", ["before", "between", "in evaluation mode"])
@on_ranks
def test_reference_passes_and_generation_never_invalidate_trace(reference_timing):
    def run_reference_pass(engine, training=True):
        with torch.no_grad(), models.disable_adapters(engine.module):
            engine.train(training)(models.create_tokens())
        engine.train()

    def run_update(engine, seed):
        with dscompat.unwrap_for_generation(engine) as module:
            module(models.create_tokens())
        if reference_timing != "between":
            run_reference_pass(engine, reference_timing == "before")
        loss = models.compute_loss(engine, seed)
        if reference_timing == "between":
            run_reference_pass(engine)
        engine.backward(loss)
        engine.step()

    with models.create_engine("engine", models.build_config(3)) as engine:
        for seed in range(2):
            run_update(engine, seed)
        with models.record_invalidations() as invalidations:
            for seed in range(2, 6):
                run_update(engine, seed)
                with torch.no_grad():
                    engine.eval()(models.create_tokens())
                run_reference_pass(engine, training=False)
        assert len(invalidations) == 0
        models.assert_same_weights(engine, models.build_reference_model(6))
