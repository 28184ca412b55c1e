name: Prepare
description: Installs Pulumi and the Python packages, and signs in to AWS through OIDC.
inputs:
  role:
    description: The ARN of the role to assume.
    required: true
  seconds:
    description: How long the session lasts. Nothing renews a session during the job.
    default: "3600"
runs:
  using: composite
  steps:
    - uses: pulumi/actions@v6 # With no command, this action only installs Pulumi.
      with:
        pulumi-version: ^3.272.0
    - run: scripts/setup --deploy
      shell: bash
    - uses: aws-actions/configure-aws-credentials@v4
      with:
        role-to-assume: ${{ inputs.role }}
        role-duration-seconds: ${{ inputs.seconds }}
        aws-region: ${{ env.AWS_REGION }}
