"""How an episode talks to the model: the recording `Policy`, in process or over HTTP."""
