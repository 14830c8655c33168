# A GPU head and spot CPU workers on AWS. Fill in both ImageIds, then, from Playfield's folder:
#
#   pip install boto3
#   ray up cluster/deploy/aws.yaml
#
# The machines cost money until `ray down cluster/deploy/aws.yaml`, which deletes their disks too.
cluster_name: playfield
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: ami-00000000000000000  # Ubuntu 24.04 with NVIDIA's driver, 580 or later
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  actors:
    min_workers: 1  # a run waits for these; more start when it has actors that need cores
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: ami-00000000000000000  # Ubuntu 24.04
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 60}}

file_mounts:
  ~/playfield: .
rsync_exclude: [.git, .venv, runs, data, __pycache__]
rsync_filter: [.gitignore]

setup_commands:
  - sh ~/playfield/cluster/deploy/set-up-node.sh
head_setup_commands:
  - ~/playfield/.venv/bin/python -m pip install boto3

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_USAGE_STATS_REPORT_URL= RAY_JOB_STOP_WAIT_TIME_S=600
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
