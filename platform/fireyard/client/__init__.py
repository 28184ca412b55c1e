"""The Python SDK. It is written once, for asyncio, and the blocking classes wrap that code."""

from fireyard.client.approvals import AsyncApprovals
from fireyard.client.blocking import (
    Approvals,
    Client,
    Command,
    Credentials,
    Files,
    Fleet,
    History,
    Incidents,
    Pools,
    Ports,
    Sandbox,
    Templates,
    Volumes,
)
from fireyard.client.commands import AsyncCommand
from fireyard.client.credentials import AsyncCredentials
from fireyard.client.files import AsyncFiles
from fireyard.client.fleet import AsyncFleet, AsyncPools
from fireyard.client.history import AsyncHistory, Bisection, Check
from fireyard.client.incidents import AsyncIncidents
from fireyard.client.platform import AsyncClient
from fireyard.client.ports import AsyncPorts
from fireyard.client.sandbox import AsyncSandbox
from fireyard.client.templates import AsyncTemplates
from fireyard.client.trees import Copied
from fireyard.client.volumes import AsyncVolumes
from fireyard.model.approvals import Approval
from fireyard.model.builds import BuildInfo, LogEntry
from fireyard.model.commands import CommandInfo, CommandResult, Exit, Gap, Output
from fireyard.model.credentials import CredentialInfo, CredentialUse
from fireyard.model.errors import (
    AuthenticationError,
    BuildFailedError,
    ConflictError,
    DiskFullError,
    FireyardError,
    ForbiddenError,
    GuestError,
    HeadersTooLargeError,
    InvalidRequestError,
    NotFoundError,
    RangeError,
    RateLimitError,
    RequestTimeoutError,
    TooLargeError,
    UnavailableError,
)
from fireyard.model.files import FileEntry, FileEvent
from fireyard.model.fleet import Alert, FleetStatus, RollInfo
from fireyard.model.history import FileChange, LoggedCommand, Step
from fireyard.model.host_changes import DrainPlan, RecoveredSandbox, RollPlan
from fireyard.model.hosts import Fenced, HostInfo, SnapshotGroup
from fireyard.model.key_activity import KeyEffect, KeyRequests, UndoneEffect
from fireyard.model.load import SandboxMetrics, Top, TopEntry
from fireyard.model.network import EgressDecision, NetworkPolicy
from fireyard.model.objectives import Objective, Objectives
from fireyard.model.pools import PoolInfo
from fireyard.model.ports import PortInfo
from fireyard.model.records import AuditEntry, Demand, FeedEvent, SandboxEvent, Usage
from fireyard.model.sandboxes import Deletion, HostedSandbox, Quarantine, SandboxInfo, State
from fireyard.model.snapshots import CheckpointInfo
from fireyard.model.templates import TemplateInfo
from fireyard.model.tenancy import ApiKey, Identity, NewApiKey, Organisation, Project
from fireyard.model.volumes import MountedVolume, VolumeInfo

__all__ = [
    "Alert",
    "ApiKey",
    "Approval",
    "Approvals",
    "AsyncApprovals",
    "AsyncClient",
    "AsyncCommand",
    "AsyncCredentials",
    "AsyncFiles",
    "AsyncFleet",
    "AsyncHistory",
    "AsyncIncidents",
    "AsyncPools",
    "AsyncPorts",
    "AsyncSandbox",
    "AsyncTemplates",
    "AsyncVolumes",
    "AuditEntry",
    "AuthenticationError",
    "Bisection",
    "BuildFailedError",
    "BuildInfo",
    "Check",
    "CheckpointInfo",
    "Client",
    "Command",
    "CommandInfo",
    "CommandResult",
    "ConflictError",
    "Copied",
    "CredentialInfo",
    "CredentialUse",
    "Credentials",
    "Deletion",
    "Demand",
    "DiskFullError",
    "DrainPlan",
    "EgressDecision",
    "Exit",
    "FeedEvent",
    "Fenced",
    "FileChange",
    "FileEntry",
    "FileEvent",
    "Files",
    "FireyardError",
    "Fleet",
    "FleetStatus",
    "ForbiddenError",
    "Gap",
    "GuestError",
    "HeadersTooLargeError",
    "History",
    "HostInfo",
    "HostedSandbox",
    "Identity",
    "Incidents",
    "InvalidRequestError",
    "KeyEffect",
    "KeyRequests",
    "LogEntry",
    "LoggedCommand",
    "MountedVolume",
    "NetworkPolicy",
    "NewApiKey",
    "NotFoundError",
    "Objective",
    "Objectives",
    "Organisation",
    "Output",
    "PoolInfo",
    "Pools",
    "PortInfo",
    "Ports",
    "Project",
    "Quarantine",
    "RangeError",
    "RateLimitError",
    "RecoveredSandbox",
    "RequestTimeoutError",
    "RollInfo",
    "RollPlan",
    "Sandbox",
    "SandboxEvent",
    "SandboxInfo",
    "SandboxMetrics",
    "SnapshotGroup",
    "State",
    "Step",
    "TemplateInfo",
    "Templates",
    "TooLargeError",
    "Top",
    "TopEntry",
    "UnavailableError",
    "UndoneEffect",
    "Usage",
    "VolumeInfo",
    "Volumes",
]
