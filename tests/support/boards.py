"""The sysfs files of Jetson boards, written from their rails in milliwatts."""


def lay_out(root, jetpack, rails):
    for index, (name, power_mw) in enumerate(rails.items()):
        chip, channel = f"1-004{index // 3}", index % 3
        if jetpack == 4:
            folder = root / f"sys/bus/i2c/drivers/ina3221x/{chip}/iio:device{index // 3}"
            files = {f"rail_name_{channel}": name, f"in_power{channel}_input": power_mw}
        else:
            folder = root / f"sys/bus/i2c/drivers/ina3221/{chip}/hwmon/hwmon{index // 3 + 1}"
            files = {
                f"in{channel + 1}_label": name,
                f"in{channel + 1}_input": 5000,
                f"curr{channel + 1}_input": power_mw // 5,
            }
            files |= {"in7_label": "sum of shunt voltages", "in7_input": 9000, "curr7_input": 9000, "curr4_input": 9000}
        folder.mkdir(parents=True, exist_ok=True)
        for file, value in files.items():
            (folder / file).write_text(f"{value}\n")
