"""Back ends for agent and evaluation frameworks. Each needs the extra of the same name.

`harbor`, `inspect` and `deepagents` adapt a framework's interface. `provisioning` builds templates
and creates sandboxes for them, and `targets` runs commands in a sandbox or in its containers.
"""
