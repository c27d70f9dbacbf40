"""What a new user does first, with an installed copy and no network."""

import socket
import subprocess
import sys
from pathlib import Path


def stay_offline(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        raise AssertionError(f"It reached for the network: {arguments}")


def main():
    import napari
    import qtpy

    import napari_countersynth as cs

    assert Path(cs.__file__).is_relative_to(sys.prefix)
    viewer = napari.Viewer()
    (sample,) = viewer.open_sample("napari-countersynth", "colin27")
    _, counterfactuals = viewer.window.add_plugin_dock_widget("napari-countersynth", "Counterfactuals")
    counterfactuals.subject_panel.start.native.click()
    session = counterfactuals.session
    session.age = 75
    session.wait()
    assert abs(session.layers["difference"].data).max() > 50
    cs.write_report(session.counterfactual, "report.html")
    cs.write_movie(session.subject, "sweep.mp4", ages=[30, 70])

    viewer.window.add_plugin_dock_widget("napari-countersynth", "Translation")
    flair = cs.explore_translation(viewer, sample).wait().image
    assert 1.2e6 < (flair.data > 0).sum() < 2.2e6
    viewer.close()
    for command in ("countersynth", "countersynth-train"):
        subprocess.run([Path(sys.executable).with_name(command), "--help"], check=True, capture_output=True)
    print(f"The installed plugin works offline, with {qtpy.API_NAME}.")


if __name__ == "__main__":
    sys.addaudithook(stay_offline)
    main()
