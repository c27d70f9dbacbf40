name: napari-countersynth
display_name: CounterSynth
categories: [Visualization, Transformations]
contributions:
  commands:
    - id: napari-countersynth.reader
      title: Open a NIfTI, MGZ, DICOM, NRRD or MetaImage scan
      python_name: napari_countersynth.viewer.plugin:get_reader
    - id: napari-countersynth.writer
      title: Save a scan as NIfTI
      python_name: napari_countersynth.viewer.plugin:write_scan
    - id: napari-countersynth.sample
      title: Open the sample brain
      python_name: napari_countersynth.viewer.plugin:sample_brain
    - id: napari-countersynth.counterfactuals
      title: Explore age and sex counterfactuals
      python_name: napari_countersynth.viewer.widget:CounterfactualWidget
    - id: napari-countersynth.translation
      title: Synthesise a missing contrast
      python_name: napari_countersynth.viewer.translation_widget:TranslationWidget
  readers:
    - command: napari-countersynth.reader
      filename_patterns:
        ["*.nii", "*.nii.gz", "*.mgz", "*.mgh", "*.hdr", "*.img", "*.nrrd", "*.nhdr", "*.mha", "*.mhd",
         "*.dcm", "*.dicom", "*.ima", "*DICOMDIR",
         "*[0-9][0-9]"]  # DICOM files often have no suffix, and end in a number
      accepts_directories: true
  writers:
    - command: napari-countersynth.writer
      display_name: NIfTI
      layer_types: [image]
      filename_extensions: [.nii.gz, .nii]
  sample_data:
    - command: napari-countersynth.sample
      key: colin27
      display_name: Colin27 brain (T1, man of 28)
  widgets:
    - command: napari-countersynth.counterfactuals
      display_name: Counterfactuals
    - command: napari-countersynth.translation
      display_name: Translation
