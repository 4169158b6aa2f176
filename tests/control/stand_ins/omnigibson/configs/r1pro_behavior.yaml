env: {automatic_reset: true, external_sensors: [{name: external_sensor0}]}
scene: {scene_model: house, load_room_types: [kitchen]}
robots:
  - obs_modalities: [rgb, depth]
    sensor_config: {VisionSensor: {sensor_kwargs: {image_height: 128, image_width: 128}}}
task: {activity_name: tidying, termination_config: {max_steps: 500}}
