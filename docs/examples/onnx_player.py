"""This plays any agent that Playfield has exported. It needs only NumPy and ONNX Runtime."""

import json

import numpy as np


class Player:
    """A player holds the memory of `count` envs, which all start at an episode's first step."""

    def __init__(self, session, count=1):
        self.session = session
        self.input_names = [each.name for each in session.get_inputs()]
        self.output_names = [each.name for each in session.get_outputs()]
        self.inputs = {"is_first": np.ones(count, bool), "last_action": np.zeros(count, np.int64)}
        state = json.loads(session.get_modelmeta().custom_metadata_map["state"])
        for name, array in state.items():
            self.inputs[name] = np.zeros([count, *array["shape"]], array["dtype"])

    def reset(self, which=True):
        """Begin a new episode in all envs, or in those that the mask `which` marks."""
        self.inputs["is_first"] |= which

    def step(self, obs, reward=0):
        """Return all outputs by name, for a batch of observations and the last step's rewards."""
        inputs = self.inputs
        if isinstance(obs, dict):
            inputs |= {f"obs.{view}": array for view, array in obs.items()}
        else:
            inputs["obs"] = obs
        inputs["reward"] = np.full(len(inputs["is_first"]), reward, np.float32)

        results = self.session.run(None, {name: inputs[name] for name in self.input_names})
        outputs = dict(zip(self.output_names, results, strict=True))

        for name, array in outputs.items():
            if name.startswith("next_state."):
                inputs[name.removeprefix("next_")] = array
        inputs["last_action"] = outputs["action"]
        inputs["is_first"][:] = False
        return outputs
