"""Test oracles that use only PyTorch and transformers, and process one sequence at a time."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tests import tiny
from tests.trainers.runs import Result


class Episode(NamedTuple):
    """The prompt's token ids, the completion's token ids, and the completion positions that are in the loss."""

    prompt: list
    ids: list
    trained: list

    @property
    def reward(self):
        return tiny.share_of_early_letters([self.ids])[0]


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory).eval()


def load_encoder(directory):
    return transformers.AutoTokenizer.from_pretrained(directory).encode


def encode_episodes(directory, rows, column="completion"):
    """Return `rows` as episodes, rendered as by the tiny chat template."""
    encode = load_encoder(directory)
    episodes = []
    for row in rows:
        prompt = encode(f"<user>{row['prompt'][0]['content']}<end><assistant>")
        ids = encode(f"{row[column][0]['content']}<end>")
        episodes.append(Episode(prompt, ids, list(range(len(ids)))))
    return episodes


def read_logged_completions(output_dir):
    return [json.loads(line) for line in Path(output_dir, "completions.jsonl").read_text().splitlines()]


def read_generated_episodes(directory, output_dir, step=1, by=None):
    """Return the completions that a run logged in `step` as episodes, with every token in the loss."""
    encode = load_encoder(directory)
    episodes = []
    for entry in read_logged_completions(output_dir):
        if entry["step"] == step and by in (None, entry.get("by")):
            ids = encode(entry["completion"])
            episodes.append(Episode(encode(entry["prompt"]), ids, list(range(len(ids)))))
    return episodes


def compute_hidden_states(model, episode):
    """Return the hidden states that predict the trained tokens."""
    states = model.get_decoder()(torch.tensor([episode.prompt + episode.ids])).last_hidden_state[0]
    return states[len(episode.prompt) - 1 :][episode.trained]


def compute_logits(model, episode):
    return model.lm_head(compute_hidden_states(model, episode))


def compute_logps(model, episode, temperature=1.0):
    targets = torch.tensor(episode.ids)[episode.trained]
    return -torch.nn.functional.cross_entropy(compute_logits(model, episode) / temperature, targets, reduction="none")


@torch.no_grad()
def compute_entropy(model, episodes, temperature):
    all_logits = torch.cat([compute_logits(model, episode) for episode in episodes])
    return torch.distributions.Categorical(logits=all_logits / temperature).entropy().mean().item()


def compute_sft_loss(model, episodes):
    return -torch.cat([compute_logps(model, episode) for episode in episodes]).mean()


class TrainingLoop:
    """A training loop that defaults to SGD. Like a trainer, it logs the mean over each step's updates."""

    def __init__(self, modules, learning_rate=None, *, optimizer=None, max_grad_norm=torch.inf):
        self._weights = dict(torch.nn.ModuleDict(modules).named_parameters())
        self._initial_weights = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._optimizer = optimizer or torch.optim.SGD(self._weights.values(), lr=learning_rate)
        self._max_grad_norm = max_grad_norm
        self._updates = []
        self._history = []

    def update(self, loss):
        self._optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._max_grad_norm)
        self._optimizer.step()
        self._updates.append([loss.item(), norm.item()])

    def end_step(self, **metrics):
        loss, grad_norm = torch.tensor(self._updates).mean(0).tolist()
        self._history.append({"loss": loss, "grad_norm": grad_norm, **metrics})
        self._updates = []

    def get_result(self):
        return Result(
            self._history, {name: weight.detach() for name, weight in self._weights.items()}, self._initial_weights
        )


def _compute_clipped_objective(ratio, advantages, low, high):
    """Return the objective of each token, and the counts of tokens clipped at the lower and upper bounds."""
    objective = torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
    low_clip_count = int(((ratio < 1 - low) & (advantages < 0)).sum())
    high_clip_count = int(((ratio > 1 + high) & (advantages > 0)).sum())
    return objective, low_clip_count, high_clip_count


def run_grpo(
    directory,
    reference_directory,
    episodes,
    advantages,
    *,
    learning_rate,
    beta,
    num_iterations=1,
    epsilon=0.2,
    epsilon_high=None,
    use_bias_correction_kl=True,
):
    """Run one step of equation 3 of Shao et al. 2024, averaged over all tokens."""
    model = load_model(directory)
    reference = load_model(reference_directory)
    training = TrainingLoop({"model": model}, learning_rate)

    def compute_all_logps(network):
        return torch.cat([compute_logps(network, episode) for episode in episodes])

    with torch.no_grad():
        old_logps = compute_all_logps(model)
        reference_logps = compute_all_logps(reference)
    token_advantages = advantages.repeat_interleave(torch.tensor([len(episode.trained) for episode in episodes]))
    for _ in range(num_iterations):
        new_logps = compute_all_logps(model)
        ratio = (new_logps - old_logps).exp()
        objective, low_clip_count, high_clip_count = _compute_clipped_objective(
            ratio, token_advantages, epsilon, epsilon_high or epsilon
        )
        kl = (reference_logps - new_logps).exp() - (reference_logps - new_logps) - 1
        if use_bias_correction_kl:
            kl = kl * ratio
        training.update((beta * kl - objective).mean())
    training.end_step(
        reward=_compute_mean_reward(episodes), clipped_below=low_clip_count, clipped_above=high_clip_count
    )
    return training.get_result()


def _compute_mean_reward(episodes):
    return sum(episode.reward for episode in episodes) / len(episodes)


def compute_group_advantages(episodes, group_size):
    rewards = torch.tensor([episode.reward for episode in episodes]).view(-1, group_size)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1)


def compute_gae(rewards, values, gamma, lam):
    """Compute equation 11 of Schulman et al. 2017 as an explicit sum."""
    deltas = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
    discounts = (gamma * lam) ** torch.arange(len(deltas))
    return torch.stack(
        [(deltas[timestep:] * discounts[: len(deltas) - timestep]).sum() for timestep in range(len(deltas))]
    )


def run_ppo(
    directory,
    reference_directory,
    rollouts,
    stop_tokens,
    *,
    learning_rate,
    num_ppo_epochs,
    temperature,
    kl_coef,
    kl_target,
    kl_horizon,
    cliprange,
    cliprange_value,
    vf_coef,
    gamma,
    lam,
    missing_eos_penalty,
    weights=1.0,
):
    """Run one step for each list of episodes, as in Ziegler et al. 2019. Only trained tokens are timesteps."""
    model = load_model(directory)
    reference = load_model(reference_directory)
    value_head = torch.nn.Linear(model.config.hidden_size, 1)
    torch.nn.init.zeros_(value_head.weight)
    torch.nn.init.zeros_(value_head.bias)
    training = TrainingLoop({"model": model, "v_head": torch.nn.ModuleDict({"summary": value_head})}, learning_rate)

    def compute_values(episode):
        return value_head(compute_hidden_states(model, episode)).view(-1)

    @torch.no_grad()
    def compute_experience(episode):
        old_logps = compute_logps(model, episode, temperature)
        kl = old_logps - compute_logps(reference, episode, temperature)
        rewards = -kl_coef * kl
        rewards[-1] += episode.reward - (0 if episode.ids[-1] in stop_tokens else missing_eos_penalty)
        values = compute_values(episode)
        return torch.stack([old_logps, kl, values, compute_gae(rewards, values, gamma, lam)])

    for episodes in rollouts:
        old_logps, kl, old_values, advantages = torch.cat([compute_experience(episode) for episode in episodes], 1)
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt()
        entropies = []
        for _ in range(num_ppo_epochs):
            entropies.append(compute_entropy(model, episodes, temperature))
            ratio = (torch.cat([compute_logps(model, episode, temperature) for episode in episodes]) - old_logps).exp()
            objective, low_clip_count, high_clip_count = _compute_clipped_objective(
                ratio, advantages, cliprange, cliprange
            )
            values = torch.cat([compute_values(episode) for episode in episodes])
            clipped_predictions = old_values + (values - old_values).clamp(-cliprange_value, cliprange_value)
            error = (values - returns) ** 2
            clipped_error = (clipped_predictions - returns) ** 2
            training.update((vf_coef * torch.maximum(error, clipped_error) / 2 - weights * objective).mean())
        clipped_values = int((clipped_error > error + 1e-6).sum())
        training.end_step(
            reward=_compute_mean_reward(episodes),
            clipped_below=low_clip_count,
            clipped_above=high_clip_count,
            clipped_values=clipped_values,
            entropy=sum(entropies) / len(entropies),
        )
        kl_error = float(kl.sum()) / len(episodes) / kl_target - 1
        kl_coef *= 1 + max(-0.2, min(kl_error, 0.2)) * len(episodes) / kl_horizon
    return training.get_result()


def run_gkd(
    directory,
    teacher_directory,
    student_episodes,
    other_episodes,
    *,
    learning_rate,
    beta,
    loss_temperature=1.0,
    sft_alpha=0,
):
    """Run one step of equation 1 of Agarwal et al. 2024, averaged over all tokens."""
    model = load_model(directory)
    training = TrainingLoop({"model": model}, learning_rate)

    def compute_probabilities(network):
        all_logits = torch.cat([compute_logits(network, episode) for episode in student_episodes + other_episodes])
        return (all_logits / loss_temperature).softmax(1)

    student = compute_probabilities(model)
    teacher = compute_probabilities(load_model(teacher_directory)).detach()
    mixture = beta * teacher + (1 - beta) * student
    divergence = beta * teacher * (teacher / mixture).log() + (1 - beta) * student * (student / mixture).log()
    loss = divergence.sum(1).mean()
    if sft_alpha:
        loss = loss + sft_alpha * compute_sft_loss(model, other_episodes)
    training.update(loss)
    training.end_step()
    return training.get_result()
