# Previews, deploys, checks and destroys one stack. docs/guides/pipeline.md explains the set-up.
name: Fireyard

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: 17 5 * * *
  workflow_dispatch:
    inputs:
      destroy:
        description: To destroy the stack and all of its data, type the stack's name
        required: true

permissions:
  contents: read
  id-token: write

env:
  STACK: dev
  AWS_REGION: us-east-1
  PULUMI_BACKEND_URL: s3://${{ vars.STATE_BUCKET }}/dev

defaults:
  run:
    shell: bash

# Cancelling `pulumi up` would leave the stack locked, so a run waits for the previous run.
concurrency:
  group: fireyard-${{ github.event.pull_request.number || 'dev' }}
  cancel-in-progress: false

jobs:
  preview:
    # A pull request from a fork gets no OIDC token.
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-24.04
    environment: dev-preview # Require a reviewer: this job runs the pull request's code.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          role: ${{ vars.PREVIEW_ROLE }}
      - run: pulumi preview -s "$STACK" --diff --policy-pack infra/policy

  deploy:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    environment: dev
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          role: ${{ vars.DEPLOY_ROLE }}
          seconds: 21600
      - run: pulumi up -s "$STACK" --yes --policy-pack infra/policy
      - name: Run the smoke test through a tunnel, because the load balancer is internal
        run: |
          FIREYARD_API_KEY=$(pulumi stack output -s "$STACK" apiKey --show-secrets)
          echo "::add-mask::$FIREYARD_API_KEY"
          export FIREYARD_API_KEY FIREYARD_URL=http://127.0.0.1:7720

          cluster=$(pulumi stack output -s "$STACK" clusterName)
          aws eks update-kubeconfig --name "$cluster"
          kubectl -n fireyard port-forward service/control 7720 &
          trap 'kill $!' EXIT
          curl --silent --show-error --output /dev/null --retry 30 --retry-delay 1 --retry-connrefused "$FIREYARD_URL"
          .venv/bin/fireyard smoke

  drift:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    environment: dev-drift
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          role: ${{ vars.PREVIEW_ROLE }}
      # Pulumi.yaml makes every run refresh first, so this compares the code with AWS itself.
      - run: pulumi preview -s "$STACK" --diff --expect-no-changes

  destroy:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    environment: dev
    timeout-minutes: 350
    steps:
      - name: Check the confirmation
        env:
          TYPED: ${{ inputs.destroy }}
        run: |
          if [[ $TYPED != "$STACK" ]]; then
            echo "Nothing was destroyed. To destroy the stack, run the workflow again and type: $STACK"
            exit 1
          fi
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          role: ${{ vars.DEPLOY_ROLE }}
          seconds: 21600
      - run: pulumi destroy -s "$STACK" --yes
