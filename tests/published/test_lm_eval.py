"""`--model atomic` beside the harness's own `hf` back end, on local task files."""

import json

import pytest

from support.commands import output, run

pytestmark = [pytest.mark.published, pytest.mark.slow]

CAPITALS = {"France": "Paris", "Türkiye": "Ankara", "India": "New Delhi", "Peru": "Lima"}
ROWS = [
    {"question": f"What is the capital of {land}?", "choices": list(CAPITALS.values()), "label": n}
    for n, land in enumerate(CAPITALS)
]
ASKED = {"doc_to_text": "Q: {{question}}\nA:", "num_fewshot": 1, "fewshot_split": "test"}
TASKS = {
    "choose": ASKED
    | {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": ASKED
    | {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices | join(', or is it ')}}?",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@pytest.fixture
def tasks(tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for name, task in TASKS.items():
        source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | {"test_split": "test"} | task))
    return tmp_path


def evaluated(model, folder, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    done = lm_eval.simple_evaluate(
        model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options
    )
    return {name: [row["filtered_resps"] for row in done["samples"][name]] for name in TASKS}


@pytest.mark.parametrize(("length", "chat"), [(256, False), (16, False), (256, True)])
def test_every_score_and_reply_is_the_hf_back_ends(smollm2, tasks, length, chat):
    from lm_eval.models.huggingface import HFLM

    from atomic.bench.lm_eval import AtomicLM

    smol = smollm2("135M")
    reference = HFLM(smol.pytorch, tokenizer=smol.tokenizer, max_length=length, device="cpu")
    theirs = evaluated(reference, tasks, apply_chat_template=chat)
    ours = evaluated(AtomicLM(smol.file("f32"), max_length=length), tasks, apply_chat_template=chat)
    assert ours["write"] == theirs["write"] and any(reply for (reply,) in ours["write"])
    for a, b in zip(ours["read"], theirs["read"], strict=True):
        assert a == pytest.approx(b, abs=0.02)
    for a, b in zip(ours["choose"], theirs["choose"], strict=True):
        assert [greedy for _, greedy in a] == [greedy for _, greedy in b]
        assert [score for score, _ in a] == pytest.approx([score for score, _ in b], abs=0.02)


def test_a_continued_message_is_rendered_as_by_transformers(smollm2):
    from atomic.bench.lm_eval import AtomicLM

    smol = smollm2("135M")
    for start in ("It is", "It is "):
        said = [{"role": "user", "content": "It is?"}, {"role": "assistant", "content": start}]
        theirs = smol.tokenizer.apply_chat_template(
            said, tokenize=False, continue_final_message=True
        )
        assert AtomicLM(smol.file("f32"), pack=False).apply_chat_template(said, False) == theirs


def test_the_command_runs_the_harness_with_our_model(smollm2, tasks):
    words = "lm-eval", "--model", "atomic", "--tasks", tasks / "choose.yaml", "--model_args"
    table = output(
        *words, f"pretrained={smollm2('135M').file('f32')},threads=1", "--trust_remote_code"
    )
    assert "|choose" in table and "|acc" in table
    done = run(*words, "dtype=float32")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: there is no argument 'dtype'")
