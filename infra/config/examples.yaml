# Valid settings, from which error messages take their examples. Tests check that every document
# is valid, and that every setting appears. An error quotes the first document that has its key.
target: aws
production: true
network:
  cidr: 10.64.0.0/16
  zones: [us-east-1a, us-east-1b, us-east-1c]
  avoidZones: [us-east-1a]
cluster:
  adminArns: ["arn:aws:iam::123456789012:role/deployer"]
  allowedCidrs: [203.0.113.0/24]
  private: false
  version: "1.36"
  nodeRelease: 1.36.5-20261107
  addons: {coredns: v1.14.7-eksbuild.35}
hostGroups:
  main: {instanceType: m6id.metal, minSize: 1, maxSize: 4}
autoscaling:
  hostBootSeconds: 900
  spareCapacityPercent: 22
  burstSpareCapacityPercent: 4
  scaleInAfterSeconds: 600
  retirementsPerHour: 20
  launchBackoffSeconds: 120
control: {instanceType: m7i.large, nodes: 3, minReplicas: 3, maxReplicas: 6}
database: {instanceClass: db.m7g.large, storageGib: 50, maintenanceWindow: "sun:04:00-sun:05:00"}
bucket: {versionDays: 7}
keys:
  dataArn: &key arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab
  ebsArn: *key
  logsArn: *key
iam: {permissionsBoundary: "arn:aws:iam::123456789012:policy/boundary", rolePath: /fireyard/}
api: {domain: api.example.com, hostedZoneId: Z0123456789}
ports: {domain: ports.example.net, hostedZoneId: Z0123456789}
egress:
  openCidrs: [10.1.0.0/16]
  closed: [admin.example.com]
  publicNameservers: [1.1.1.1]
  caCertificates: "-----BEGIN CERTIFICATE-----\n...\n-----END CERTIFICATE-----"
bakes:
  proxy: http://proxy.example.com:3128
  noProxy: [mirror.example.com]
  parentImage: registry.example.com/debian:bookworm-slim
  debianSources: ["deb http://mirror.example.com/debian bookworm main"]
  parentAmi: ami-0123456789abcdef0
release:
  hostAmi: ami-0123456789abcdef0
  image: registry.example.com/fireyard@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  shareWithAccounts: ["210987654321"]
  keepImages: 10
  keepImageDays: 90
monitoring:
  managed: true
  pageTo: [oncall@example.com]
  ticketTo: [sre@example.com]
  metricsDays: 150
  logDays: 30
  otlpEndpoint: http://collector.example.com:4318
  runbooksUrl: https://git.example.com/fireyard/blob/main/runbooks
  shipLogs: true
  grafana: true
---
target: aws
network:
  existing:
    vpcId: vpc-0123456789abcdef0
    privateSubnetIds: [subnet-0123456789abcdef0, subnet-0123456789abcdef1]
    publicSubnetIds: [subnet-0123456789abcdef2, subnet-0123456789abcdef3]
hostGroups:
  main:
    otherInstanceTypes: [m6idn.metal]
    surge: 1
    priority: 0
    dataVolumeGib: 1000
    dataVolumeIops: 16000
    dataVolumeMibPerSecond: 1000
    capacityReservation: cr-0123456789abcdef0
    spot: false
database:
  existing:
    host: db.example.com
    port: 5432
    name: fireyard
    user: fireyard
    secretArn: arn:aws:secretsmanager:us-east-1:123456789012:secret:fireyard-db-AbCdEf
    secretKeyArn: &key arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab
    securityGroupId: sg-0123456789abcdef0
  caCertificates: "-----BEGIN CERTIFICATE-----\n...\n-----END CERTIFICATE-----"
bucket:
  existing: {name: example-fireyard, keyArn: *key}
api:
  domain: api.example.com
  certificateArn: &certificate arn:aws:acm:us-east-1:123456789012:certificate/1234abcd
  internal: true
  allowedCidrs: [10.0.0.0/8]
ports: {domain: ports.example.net, certificateArn: *certificate}
egress: {allowGatewayEndpoints: false}
---
target: kubernetes
namespace: fireyard
image: registry.example.com/fireyard@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
registryLogin: {user: deployer, password: PASSWORD}
hostGroups:
  main: {memoryMib: 16384, dataDevice: /dev/nvme1n1, dataFileGib: 50}
database:
  host: db.example.com
  port: 5432
  name: fireyard
  user: fireyard
  password: PASSWORD
  sslMode: verify-full
  caCertificates: &pem "-----BEGIN CERTIFICATE-----\n...\n-----END CERTIFICATE-----"
objectStore:
  endpoint: https://s3.example.com
  bucket: fireyard
  region: us-east-1
  accessKeyId: KEY_ID
  secretAccessKey: SECRET_KEY
  caCertificates: *pem
masterKey: "0000000000000000000000000000000000000000000000000000000000000000"
trial:
  image: registry.example.com/fireyard-trial@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  storageClass: standard
  databaseGib: 5
  objectsGib: 20
control: {replicas: 2}
api: {allowedNamespaces: [ingress-nginx]}
ports: {domain: ports.example.net}
clusterCidrs: [10.244.0.0/16, 10.96.0.0/12, 192.168.1.0/24]
egress:
  openCidrs: [10.1.0.0/16]
  closed: [admin.example.com]
  publicNameservers: [1.1.1.1]
  caCertificates: *pem
monitoring:
  otlpEndpoint: http://collector.example.com:4318
  runbooksUrl: https://git.example.com/fireyard/blob/main/runbooks
  scraperNamespaces: [monitoring]
---
# This document has no target, so it serves both.
memoryOvercommit: 1.5
privateRegistries: ["registry.example.com:5000"]
smokeUrl: https://example.com/
tuning: {bootSeconds: 120, objectRetentionSeconds: 1296000}
pools:
  default: {minSize: 2, maxSize: 100}
  large:
    template: base
    vcpus: 2
    memoryMib: 4096
    diskMib: 8192
    schedules:
      - {days: [mon, tue], start: "08:00", end: "18:00", timeZone: Europe/Paris, minSize: 50}
  prepared: {checkpoint: ready}
templates:
  private: {image: "registry.example.com:5000/app:1", login: deployer, password: PASSWORD}
  browser: {recipe: browser, vcpus: 2, memoryMib: 2048, diskMib: 8192}
  tools: {parent: base, run: [pip install numpy], network: allowlist, allow: [pypi]}
  app:
    dockerfile: hostimage/trial/Dockerfile
    context: hostimage/trial
    args: {VERSION: "1"}
    target: final
    start: ./serve
    readyPort: 8000
    readySeconds: 60
  worker: {parent: base, start: ./work, ready: test -e /tmp/ready}
  docker: {recipe: docker, init: systemd}
  services: {parent: docker, compose: examples/compose/compose.yaml}
  cache: {image: "redis:7", startImageCommand: true}
